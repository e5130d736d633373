"""Meters a process under `torchflops meter`, from its import of torch to its exit."""

import os
import sys
from contextlib import suppress
from multiprocessing import util
from traceback import walk_stack

import torch

from torchflops.analysis.devices.choice import choose_hardware
from torchflops.analysis.metrics.mfu import ReferencePeak
from torchflops.capture.processes.startup import stderr
from torchflops.errors import say
from torchflops.metering.csv_file import Appender
from torchflops.metering.display import Display
from torchflops.metering.figures import UNSEEN, Figures, Row
from torchflops.metering.run import Run
from torchflops.metering.startup import Plan

_WAIT_AT_EXIT_S = 10


class _Agent:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.file = plan, Appender(plan.output, self._warn)
        self._display, self._has_computed = Display(plan.quiet), False
        figures = Figures(choose_hardware(plan.hardware) if plan.hardware else None, ReferencePeak.of(plan.mfu_peak))
        self._run = Run(figures, self._add, self._warn, self.file.withdraw, steps_from=plan.steps_from)

    def end(self) -> bool:
        with suppress(KeyboardInterrupt):
            self._run.close(0 if getattr(sys, "last_value", None) else _WAIT_AT_EXIT_S)
        self.file.close()
        self._display.sum_up(self.plan.output)
        return self._has_computed

    def _add(self, row: Row) -> None:
        """A process that only prepares data gets no file."""
        self._has_computed |= row["mfu_withheld"] != UNSEEN and not torch.utils.data.get_worker_info()
        if self._has_computed:
            self.file.write(row)
            self._display.add(row)

    def _warn(self, message: str) -> None:
        self._display.clear()
        say(f"warning: {message}", stderr())


_agents: list[_Agent] = []


def follow(plan: Plan) -> None:
    _agents.append(agent := _Agent(plan))
    # A process that multiprocessing forks runs these, and no exit handlers.
    util.register_after_fork(agent, lambda _: util.Finalize(None, end, exitpriority=0))


def end() -> bool:
    """Whether this process had steps."""
    try:
        return bool(_agents) and _agents.pop().end()
    except Exception as error:
        say(f"warning: the last steps were not metered ({type(error).__name__}: {error})", stderr())
        return True


def _after_fork() -> None:
    if _agents:
        parents = _agents.pop()
        parents.file.close()
        if not any(each.f_globals.get("__name__") == "torch.utils.data.dataloader" for each, _ in walk_stack(None)):
            follow(parents.plan)


os.register_at_fork(after_in_child=_after_fork)
