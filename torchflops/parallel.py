"""Runs a function over a stream of items on this machine's cores."""

import mmap
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, cycle, islice
from typing import Any, TypeVar

from torchflops.errors import TorchflopsError

T = TypeVar("T")
U = TypeVar("U")

_FEW_ITEMS = 6
_SLOT_BYTES = 2**21
_inherited: list[Callable[[Any], Any]] = []


def available_workers() -> int:
    """Workers are forked: a spawned one would run the caller's script again. Only Linux forks safely."""
    if sys.platform != "linux":
        return 1
    processes = sys.modules.get("multiprocessing")
    return 1 if processes and processes.current_process().daemon else len(os.sched_getaffinity(0))


def ordered_map(function: Callable[[T], U], items: Iterable[T], workers: int, few: int = _FEW_ITEMS) -> Iterator[U]:
    """Like `map`, holding only a few items at a time. Up to `few` items are not worth starting processes for.

    Workers inherit the function, so it need not be one that pickles.
    """
    items = iter(items)
    first = list(islice(items, min(few + 1, _in_flight(workers))))
    if workers == 1 or len(first) <= few:
        yield from map(function, chain(first, items))
        return

    from concurrent.futures import Future, ProcessPoolExecutor
    from multiprocessing import get_context

    running: deque[Future[U]] = deque()
    with ProcessPoolExecutor(workers, get_context("fork"), _begin, (function,)) as pool, _deaths_explained():
        for item in chain(first, items):
            running.append(pool.submit(_call_inherited, item))
            if len(running) == _in_flight(workers):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def map_buffers(function: Callable[[bytes | memoryview], U], buffers: Iterable[bytes], workers: int) -> Iterator[U]:
    """Hands the buffers over in shared memory: a pipe would cost a third as much as decoding them does."""
    if workers == 1:
        return map(function, buffers)
    shared = memoryview(mmap.mmap(-1, _in_flight(workers) * _SLOT_BYTES))

    def placed(start: int, buffer: bytes) -> bytes | slice:
        if len(buffer) > _SLOT_BYTES:
            return buffer
        shared[start : start + len(buffer)] = buffer
        return slice(start, start + len(buffer))

    items = map(placed, cycle(range(0, len(shared), _SLOT_BYTES)), buffers)
    return ordered_map(lambda item: function(shared[item] if isinstance(item, slice) else item), items, workers)


def _in_flight(workers: int) -> int:
    return 4 * workers


def _begin(function: Callable[[Any], Any]) -> None:
    """A worker ends with its parent, however that ends, and leaves Ctrl-C to it."""
    from multiprocessing import parent_process

    def end_with_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    _inherited.append(function)


@contextmanager
def _deaths_explained() -> Iterator[None]:
    from concurrent.futures import BrokenExecutor

    try:
        yield
    except BrokenExecutor as error:
        raise TorchflopsError(
            "a worker process was killed, most likely for lack of memory; `taskset -c 0` leaves only one"
        ) from error


def _call_inherited(item: Any) -> Any:
    return _inherited[-1](item)
