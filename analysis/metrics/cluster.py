"""Runs a task for each file on a Dask cluster, and gives the results in order."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torchflops.errors import TorchflopsError, say
from torchflops.readers.opening import is_url

T = TypeVar("T")
_BATCH = 64
_TASKS_IN_FLIGHT = 256


def on_cluster(task: Callable[[str], T], files: Sequence[str], scheduler: str) -> Iterator[T]:
    try:
        from distributed import Client
    except ImportError:
        raise TorchflopsError('--scheduler needs Dask: install torchflops with its extra, ".[dask]"') from None
    try:
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TorchflopsError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from error
    paths = [name if is_url(name) else os.path.abspath(name) for name in files]
    with client:
        if not client.nthreads():
            say(f"warning: the scheduler at {scheduler} has no workers; waiting for one")
        running: deque[Any] = deque()
        for first in range(0, len(paths), _BATCH):
            running.append(client.map(task, paths[first : first + _BATCH], pure=False, key="digest"))
            if len(running) * _BATCH > _TASKS_IN_FLIGHT:
                yield from client.gather(running.popleft())
        while running:
            yield from client.gather(running.popleft())
