"""Tells the threads that run operators from the pool threads that help inside one."""

import threading
from contextlib import ExitStack

import numpy as np

from torchflops.analysis.join.spans import Spans
from torchflops.capture.patching import patch
from torchflops.columns import NONE, Coded, Table, indices


def watch_python_threads(undo: ExitStack) -> set[int | None]:
    """A set that fills with the system's numbers for Python's threads."""
    found, start = {thread.native_id for thread in threading.enumerate()}, threading.Thread.start

    def noted_start(thread: threading.Thread) -> None:
        start(thread)
        found.add(thread.native_id)

    patch(undo, threading.Thread, "start", noted_start)
    return found


def with_pool_threads_apart(events: Table, python_threads: set[int | None]) -> Table:
    """An operator's wall time already covers its pool threads, so what they dispatch must not count again."""
    operators = events.category.isin("op")
    own = np.isin(events.thread, [thread for thread in python_threads if thread])
    if not (operators & ~own).any():
        return events
    autograd = np.unique(events.thread[operators & (events.forward_thread > 0)])
    others = indices(operators & ~own & ~np.isin(events.thread, autograd))
    computing = operators & own & events.name.test(lambda name: name.startswith("aten::"))
    on_their_own = events.thread[others[Spans(events, computing, any_thread=True).around(others) == NONE]]
    helping = others[~np.isin(events.thread[others], on_their_own)]
    return events.assign(category=events.category.replace(helping, Coded.full(len(helping), "pool_op")))
