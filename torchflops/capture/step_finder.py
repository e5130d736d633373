"""Finds a program's steps: from `recording.step()`, or else the optimizer, or else the outermost module."""

import gc
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch._C._profiler import _RecordFunctionFast
from torch.optim.optimizer import Optimizer

from torchflops import markers
from torchflops.capture.dynamo import never_compiled, patch_unseen
from torchflops.capture.modules import ModuleWatcher
from torchflops.capture.patching import before, when_imported
from torchflops.columns import Table, indices
from torchflops.trace import StepTiming, from_attributes

SOURCES = MANUAL, OPTIMIZER, MODULE = "manual", "optimizer", "module"
_MAX_TIMED = 1000


@dataclass
class _Series:
    """The steps according to one source."""

    number: int = 0
    shapes: list[object] = field(default_factory=list)
    module_calls: int = 0
    works: dict[int, str] = field(default_factory=dict)
    stamps: dict[int, tuple[int, Any]] = field(default_factory=dict)


class StepFinder:
    """Calls `on_step` with each new step's number, between that step and the last."""

    def __init__(self, undo: ExitStack, on_step: Callable[[int], None], *, manual: bool, controls_window: bool) -> None:
        self.source = MANUAL if manual else MODULE
        self.timing = True
        """Until the profiler first starts, which can slow a process even after it stops."""
        self.capturing = False
        self.captured_optimizer = False
        self._on_step = on_step
        self._series = {source: _Series() for source in SOURCES}
        self._called: set[int] = set()
        self._optimizer: int | None = None
        self._optimizer_is_compiled = False
        self._lock = threading.RLock()
        self._modules = ModuleWatcher(undo, self.outermost_call)
        if controls_window:  # a window cannot wait for the first optimizer step to learn that there is one
            before(undo, Optimizer, "__init__", lambda *_, **__: self._prefer(OPTIMIZER))
            if any(issubclass(type(each), Optimizer) for each in gc.get_objects()):
                self._prefer(OPTIMIZER)

        @never_compiled
        def after_step(optimizer: Optimizer) -> None:
            self._optimizer = self._optimizer or id(optimizer)  # of several, one marks the steps
            self.captured_optimizer = self.capturing
            if self._optimizer == id(optimizer):
                self.advance(OPTIMIZER)

        # torch calls this empty method after each step. Compiled code would guard on a registered hook.
        patch_unseen(undo, Optimizer, "_optimizer_step_code", after_step)
        when_imported(
            undo, "torch._dynamo", lambda dynamo: before(undo, dynamo.convert_frame, "_compile", self._on_compile)
        )

    def _on_compile(self, code: CodeType, *_: object, **__: object) -> None:
        """A compiled optimizer's steps cannot be seen."""
        if code.co_filename == Optimizer.profile_hook_step.__code__.co_filename:
            self._optimizer_is_compiled = True
            self.source = MODULE if self.source == OPTIMIZER else self.source

    def _prefer(self, source: str) -> None:
        if not (source == OPTIMIZER and self._optimizer_is_compiled):
            self.source = min(self.source, source, key=SOURCES.index)

    def outermost_call(self, key: int, shape: object) -> None:
        """A step begins when something is called that has already been called in this one."""
        if self.capturing:
            return
        if not self._called:
            self.mark(MODULE, OPTIMIZER)  # step 0 leaves out the start-up before the first call
        elif key in self._called:
            self._called.clear()
            self.advance(MODULE)
        self._called.add(key)
        for source in SOURCES[: SOURCES.index(self.source) + 1]:
            if len(shapes := self._series[source].shapes) < _MAX_TIMED:
                shapes.append(shape)

    def outermost_replay(self, key: int) -> None:
        if not self._modules.depth.inside and torch._C._current_graph_task_id() == -1:
            self.outermost_call(key, key)

    def advance(self, source: str) -> None:
        self._prefer(source)
        if source != self.source or self.capturing:
            return
        with self._lock:
            series = self._series[source]
            work = repr((series.shapes, self._modules.calls - series.module_calls))
            series.works[series.number] = f"{zlib.crc32(work.encode()):08x}"
            series.shapes, series.module_calls = [], self._modules.calls
            _mark("step_end", source, series.number)
            series.number += 1
            if self.timing:
                series.stamps[series.number] = _stamp()
                series.stamps.pop(series.number - _MAX_TIMED, None)
            self._on_step(series.number)
            self.mark(source)

    def mark(self, *sources: str) -> None:
        for source in sources:
            _mark("step_start", source, self._series[source].number)

    @property
    def steps_ended(self) -> int:
        return self._series[self.source].number

    def timings(self, recorded: set[int]) -> list[StepTiming]:
        series = self._series[self.source]
        timed = {
            step: _elapsed_ns(stamp, series.stamps[step + 1])
            for step, stamp in series.stamps.items()
            if step + 1 in series.stamps
        }
        return [
            StepTiming(step, work, timed.get(step))
            for step, work in series.works.items()
            if step in timed or step in recorded
        ]

    def with_step_spans(self, events: Table, program_ended: bool) -> Table:
        """Turns the marks at each step's start and end into one event. A module's last step ends with the program."""
        is_mark = events.category.isin("step_start", "step_end")
        rows = indices(
            is_mark & events.attributes.test(lambda text: from_attributes(text).get("source") == self.source)
        )
        rows = rows[np.argsort(events.start_ns[rows])]
        starts = {events.name.at(row): row for row in rows if events.category.at(row) == "step_start"}
        ends = {events.name.at(row): events.start_ns[row] for row in rows if events.category.at(row) == "step_end"}
        last = str(self.steps_ended)
        if program_ended and self.source == MODULE and self._called and last in starts:
            ends[last] = (events.start_ns + events.duration_ns)[events.category.isin("op", "module")].max(initial=0)
        whole = [name for name in starts if name in ends]
        steps = events[np.array([starts[name] for name in whole], np.int64)]
        steps = steps.assign(
            category=steps.category.map(lambda _: "step"),
            duration_ns=(np.array([ends[name] for name in whole], np.int64) - steps.start_ns).clip(0),
        )
        return Table.concat([events[~is_mark], steps])


def _mark(category: str, source: str, number: int) -> None:
    if torch.autograd.profiler._is_profiler_enabled:
        with _RecordFunctionFast(markers.encode(category, str(number), source=source)):
            pass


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
