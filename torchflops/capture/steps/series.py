"""The steps according to one source: their marks in the trace, and their times before the profiler started."""

import time
from typing import Any

import torch

from torchflops import markers

_MAX_TIMED = 1000


class StepSeries:
    def __init__(self, source: str) -> None:
        self.source, self.number = source, 0
        self._labels = {each: markers.encode(each, "{}", source=source) for each in ("step_start", "step_end")}
        self._fingerprints: dict[int, int] = {}
        self._stamps: dict[int, tuple[int, Any]] = {}

    def mark_start(self) -> None:
        self._mark("step_start")

    def end_step(self, fingerprint: int, timing: bool) -> int:
        """Returns the next step's number. Without a fingerprint, nothing says that two steps did the same work."""
        if fingerprint and (timing or torch.autograd.profiler._is_profiler_enabled):
            self._fingerprints[self.number] = fingerprint
        self._mark("step_end")
        self.number += 1
        if timing:
            self._stamps[self.number] = _stamp()
            self._stamps.pop(self.number - _MAX_TIMED, None)
            self._fingerprints.pop(self.number - _MAX_TIMED, None)
        return self.number

    def _mark(self, category: str) -> None:
        if torch.autograd.profiler._is_profiler_enabled:
            with torch._C._profiler._RecordFunctionFast(self._labels[category].replace("{}", str(self.number))):
                pass

    def timings(self) -> list[tuple[int, str, int | None]]:
        """Each step's number, its fingerprint, and its time if the profiler had not yet run."""
        stamps = self._stamps
        timed = {step: _elapsed_ns(stamps[step], stamps[step + 1]) for step in stamps if step + 1 in stamps}
        return [
            (step, f"{fingerprint % 2**32:08x}", timed.get(step)) for step, fingerprint in self._fingerprints.items()
        ]


def _stamp() -> tuple[int, Any]:
    """An event in the GPU's queue marks when both the host and the GPU got here, and makes neither wait."""
    event = torch.cuda.Event(enable_timing=True) if torch.cuda.is_initialized() else None
    if event:
        event.record()
    return time.perf_counter_ns(), event


def _elapsed_ns(start: tuple[int, Any], end: tuple[int, Any]) -> int | None:
    if not (start[1] and end[1]):
        return end[0] - start[0]
    try:
        return round(float(start[1].elapsed_time(end[1])) * 1e6)
    except (RuntimeError, ValueError):  # the program changed GPU, or broke it
        return None
