"""Hands a spool to a writer in a process of its own, so that the program imports none of our libraries."""

import json
import os
import select
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from torchflops.capture.background import Descriptor, start_detached
from torchflops.capture.processes.plan import Plan, is_top
from torchflops.capture.saving.spool import Spool
from torchflops.errors import say

_RUN = """import sys
sys.path[:] = sys.argv[4:]
from torchflops.capture.processes.writer import main
main(*sys.argv[1:4])"""


@dataclass(frozen=True)
class Sender:
    """The process whose spool it is."""

    spool: str
    is_top: bool
    keeps_empty_trace: bool
    alive_s: tuple[float, float]
    is_root: bool


class Handover:
    def __init__(self, plan: Plan, started_s: float, stderr: Callable[[], int]) -> None:
        self._plan, self._started_s, self._stderr = plan, started_s, stderr
        self._until_written: Descriptor | None = None

    def send(self, spool: Spool, keeps_empty_trace: bool) -> None:
        try:
            alive = self._started_s, time.time()
            sender = Sender(str(spool.seal()), is_top(), keeps_empty_trace, alive, self._plan.is_root)
            ends_with_writer, held_by_writer = os.pipe()
            self._until_written = Descriptor(ends_with_writer)
            try:
                start_writer(self._plan, "write", json.dumps(asdict(sender)), self._stderr(), held_by_writer)
            finally:
                os.close(held_by_writer)
        except Exception as error:
            say(f"error: cannot save the trace in {self._plan.folder}: {error}", self._stderr())

    def wait(self, seconds: float | None) -> bool:
        """Whether the writer has ended."""
        if self._until_written and (pipe := self._until_written.number):
            ending = select.poll()
            ending.register(pipe, select.POLLIN)
            if not ending.poll(None if seconds is None else 1000 * seconds):
                return False
            self._until_written.close()
        return True


def start_writer(plan: Plan, task: str, argument: str, stderr: int, *descriptors: int) -> None:
    command = [plan.python, "-I", "-c", _RUN, task, plan.encode(), argument, *plan.python_path]
    start_detached(command, descriptors, stderr)


def end_without_torch(plan: Plan, started_s: float, stderr: Callable[[], int]) -> None:
    """This process may have been the launcher of others."""
    spool, handover = Spool(plan.folder), Handover(plan, started_s, stderr)
    spool.facts.omissions.append("The trace is empty: the program never imported torch.")
    handover.send(spool, keeps_empty_trace=plan.is_root and not hasattr(sys, "last_value"))
    handover.wait(None)
