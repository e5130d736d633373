"""The steps according to one source: their marks in the trace, and their times before the profiler started."""

import time
from typing import Any

import numpy as np
import torch
from torch._C._profiler import _RecordFunctionFast

from torchflops import markers
from torchflops.columns import Table, indices
from torchflops.trace import StepTiming, from_attributes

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
        if fingerprint:
            self._fingerprints[self.number] = fingerprint
        self._mark("step_end")
        self.number += 1
        if timing:
            self._stamps[self.number] = _stamp()
            self._stamps.pop(self.number - _MAX_TIMED, None)
        return self.number

    def _mark(self, category: str) -> None:
        if torch.autograd.profiler._is_profiler_enabled:
            with _RecordFunctionFast(self._labels[category].replace("{}", str(self.number))):
                pass

    def timings(self, recorded: set[int]) -> list[StepTiming]:
        stamps = self._stamps
        timed = {step: _elapsed_ns(stamps[step], stamps[step + 1]) for step in stamps if step + 1 in stamps}
        wanted = [step for step in self._fingerprints if step in timed or step in recorded]
        return [StepTiming(step, f"{self._fingerprints[step] % 2**32:08x}", timed.get(step)) for step in wanted]

    def with_spans(self, events: Table, close_last: bool) -> Table:
        """Turns the marks at each step's start and end into one event."""
        is_mark = events.category.isin("step_start", "step_end")
        own = events.attributes.test(lambda text: from_attributes(text).get("source") == self.source)
        rows = indices(is_mark & own)
        rows = rows[np.argsort(events.start_ns[rows])]
        starts = {events.name.at(row): row for row in rows if events.category.at(row) == "step_start"}
        ends = {events.name.at(row): events.start_ns[row] for row in rows if events.category.at(row) == "step_end"}
        if close_last:
            in_model = events.category.isin("module", "replay") | (events.forward_thread > 0)
            in_model |= events.name.test(lambda name: name.startswith("Torch-Compiled Region"))
            ends[str(self.number)] = (events.start_ns + events.duration_ns)[in_model].max(initial=0)
        whole = [name for name in starts if name in ends]
        steps = events[np.array([starts[name] for name in whole], np.int64)]
        steps = steps.assign(
            category=steps.category.map(lambda _: "step"),
            duration_ns=(np.array([ends[name] for name in whole], np.int64) - steps.start_ns).clip(0),
        )
        return Table.concat([events[~is_mark], steps])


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
