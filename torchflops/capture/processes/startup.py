"""Runs as a Python process starts under a plan. Nothing here imports torch or NumPy before the program does."""

import atexit
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from torchflops.capture.background import Descriptor
from torchflops.capture.imports import when_imported
from torchflops.capture.processes.plan import TOP, Plan, is_top
from torchflops.errors import say

_AGENT = "torchflops.capture.processes.agent"
started_s: list[float] = []
"""When this process began, if it did so under a plan."""
_first_stderr: list[Descriptor] = []


def stderr() -> int:
    """The one that the process began with: a program may point its own at a log, or capture it."""
    return (_first_stderr and _first_stderr[0].number) or 2


def keep_stderr() -> None:
    with suppress(OSError):
        _first_stderr.append(Descriptor(os.dup(2)))
        os.register_at_fork(after_in_child=_first_stderr[-1].close)  # or a daemon would hold its caller's pipe open


def follow_the_plan() -> None:
    keep_stderr()
    os.environ.setdefault(TOP, str(os.getpid()))
    started_s.append(time.time())
    atexit.register(_safely(_at_exit))  # the first to be registered, and so the last to run
    when_imported("torch", _safely(lambda _: import_module(_AGENT).follow()))
    when_imported("cupy", _safely(_begin_with_the_first_array))


def on_work() -> None:
    """For work that torch does not see: begins the recording that this process is waiting with, if there is one."""
    if started_s:
        import_module("torch")
    if agent := sys.modules.get(_AGENT):
        agent.on_work()


def _begin_with_the_first_array(cupy: Any) -> None:
    allocate = cupy.cuda.get_allocator()

    def first_allocation(size: int) -> Any:
        if cupy.cuda.get_allocator() is first_allocation:
            cupy.cuda.set_allocator(allocate)
        _safely(on_work)()
        return allocate(size)

    cupy.cuda.set_allocator(first_allocation)


def _at_exit() -> None:
    if agent := sys.modules.get(_AGENT):
        agent.end()
    elif is_top() and (plan := Plan.of_this_process()) and (plan.is_root or os.times().children_user):
        import_module("torchflops.capture.processes.handover").end_without_torch(plan, started_s[0], stderr)


def _safely(function: Callable[..., object]) -> Callable[..., None]:
    def run(*arguments: object) -> None:
        try:
            function(*arguments)
        except Exception as error:
            say(f"warning: process {os.getpid()} is not recorded ({type(error).__name__}: {error})", stderr())

    return run
