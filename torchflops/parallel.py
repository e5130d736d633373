"""Runs a function over a stream of items on this machine's cores."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

_FEW_ITEMS = 4


def available_workers() -> int:
    """Workers are forked: a spawned one would run the caller's script again. Only Linux forks safely."""
    if sys.platform != "linux":
        return 1
    processes = sys.modules.get("multiprocessing")
    return 1 if processes and processes.current_process().daemon else len(os.sched_getaffinity(0))


def ordered_map(function: Callable[[T], U], items: Iterable[T], workers: int, few: int = _FEW_ITEMS) -> Iterator[U]:
    """Like `map`, holding only a few items at a time. Up to `few` items are not worth starting processes for."""
    items = iter(items)
    first = list(islice(items, few + 1))
    if workers == 1 or len(first) <= few:
        yield from map(function, chain(first, items))
        return

    from concurrent.futures import Future, ProcessPoolExecutor
    from multiprocessing import get_context

    running: deque[Future[U]] = deque()
    with ProcessPoolExecutor(workers, get_context("fork")) as pool:
        for item in chain(first, items):
            running.append(pool.submit(function, item))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
