"""The steps according to one source: their marks in the trace, and their times while no profiler runs."""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchflops.capture.marks import mark
from torchflops.capture.window import OPTIMIZER

EVALUATION = "evaluation"
_MAX_TIMED = 1000
Timing = tuple[int, str, int | None, int, bool, int | None]
"""The fields of a `StepTiming`."""


class Stamp(NamedTuple):
    host_ns: int
    event: torch.Event | None

    @staticmethod
    def now() -> "Stamp":
        """An event in the GPU's queue marks when both the host and the GPU got here, and makes neither wait."""
        # Recording one on a GPU that the program does not use would take memory there.
        in_use = torch.cuda.is_initialized() and vars(torch._C)["_cuda_hasPrimaryContext"](torch._C._cuda_getDevice())
        event = torch.Event("cuda", enable_timing=True) if in_use else None
        if event:
            event.record()
        return Stamp(time.perf_counter_ns(), event)

    def is_reached(self) -> bool:
        return not self.event or self.event.query()

    def until(self, end: "Stamp") -> int | None:
        if not (self.event and end.event):
            return end.host_ns - self.host_ns
        try:
            return round(float(self.event.elapsed_time(end.event)) * 1e6)
        except (RuntimeError, ValueError):  # the GPU has not got there, or the program changed GPU or broke it
            return None


class StepSeries:
    def __init__(self, source: str) -> None:
        self.source, self.number = source, 0
        self.began: Stamp | None = None
        """Only while this step has been free of the profiler."""
        self._timed: deque[tuple[int, tuple[int, int], list[Stamp]]] = deque(maxlen=_MAX_TIMED)
        self._recorded: list[tuple[int, tuple[int, int], int | None, int | None]] = []

    def mark_start(self) -> None:
        self._mark("step_start")

    def mark_end(self) -> None:
        self._mark("step_end")

    def end_step(
        self, work: tuple[int, int], ended: Stamp | None, pauses: Sequence[Stamp | None] = (), mark: bool = True
    ) -> int:
        """`pauses` has the start and the end of each. Returns the next step's number."""
        pauses = pauses if self.source == OPTIMIZER else ()  # any other step keeps its evaluations
        if self.began and ended and all(pauses):
            self._timed.append((self.number, work, [self.began, *filter(None, pauses), ended]))
        elif torch.autograd.profiler._is_profiler_enabled:
            self._recorded.append((self.number, work, None, None))
        if mark:
            self.mark_end()
        self.number, self.began = self.number + 1, ended
        return self.number

    def take_timings(self) -> list[Timing]:
        """Of the steps since it was last called."""
        timed, self._timed = list(self._timed), deque(maxlen=_MAX_TIMED)
        steps, self._recorded = self._recorded, []
        for step, work, stamps in timed:
            parts = list(map(Stamp.until, stamps[::2], stamps[1::2]))
            on_host = sum(end.host_ns - start.host_ns for start, end in zip(stamps[::2], stamps[1::2], strict=True))
            steps += [] if None in parts else [(step, work, sum(filter(None, parts)), on_host)]
        return [
            (step, f"{kind % 2**32:08x}", time, load % 2**62, self.source == EVALUATION, on_host)
            for step, (kind, load), time, on_host in steps
        ]

    def _mark(self, category: str) -> None:
        if torch.autograd.profiler._is_profiler_enabled:
            with mark(category, str(self.number), source=self.source):
                pass
