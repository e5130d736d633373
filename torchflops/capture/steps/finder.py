"""Finds a program's steps: from `recording.step()`, or else the optimizer, or else the outermost call."""

import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from weakref import ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchflops.capture.steps.census import Census
from torchflops.capture.steps.evaluation import Evaluations
from torchflops.capture.steps.series import EVALUATION, Stamp, StepSeries, Timing
from torchflops.capture.steps.workload import Workload
from torchflops.capture.window import MANUAL, MODULE, OPTIMIZER, SOURCES, Window

_WEIGHTLESS = "module without weights"
_LOSS_OR_TRANSFORM = re.compile("loss|transform(?!er)|augment|metric", re.I)


class _Nesting(threading.local):
    inside = False
    """Of a module call."""


class StepFinder:
    """Calls `on_step` with each new step's number, between that step and the last."""

    def __init__(
        self,
        window: Window,
        on_step: Callable[[int], None],
        new_series: Callable[[str], StepSeries] = StepSeries,
        workload: Workload | None = None,
    ) -> None:
        self.source = MANUAL if window.schedule else window.steps_from or MODULE
        self.census, self.nesting, self.workload = Census(), _Nesting(), workload or Workload()
        self.capturing = self.captured_optimizer = False
        self._window, self._on_step, self._lock = window, on_step, threading.RLock()
        self._series = {source: new_series(source) for source in SOURCES}
        self._new_series = new_series
        self.evaluations = Evaluations(
            new_series(EVALUATION), self.workload, self._stamp, lambda: self.source == OPTIMIZER
        )
        self._is_trained: dict[int, bool] = {}
        self._timing = True
        self._opener: int | None = None
        self._called: set[int] = set()
        self._eager_threads, self._compiled_threads = set[int](), set[int]()
        self._checked: set[int] = set()
        self._leading_optimizer: Callable[[], Optimizer | None] = lambda: None
        self._other_optimizers: set[int] = set()
        self._optimizer_was_seen = False
        self._weights_when_expected: int | None = None

    @property
    def series(self) -> StepSeries:
        return self._series[self.source]

    @property
    def last_step_is_open(self) -> bool:
        """Only the next call ends a step that a call began."""
        return self.source == MODULE and bool(self._called)

    @property
    def missed_calls(self) -> bool:
        """While one thread is in compiled code, no thread's module calls are seen."""
        return (
            bool(self._eager_threads and self._compiled_threads)
            and len(self._eager_threads | self._compiled_threads) > 1
        )

    def is_outermost(self) -> bool:
        """Not inside a module, a backward pass (where a checkpoint runs modules again) or an export."""
        return not (self.nesting.inside or torch._C._current_graph_task_id() != -1 or torch.compiler.is_compiling())

    def time_steps(self, timing: bool) -> None:
        """Not while the profiler runs, nor while what it left behind slows the process."""
        self._timing = timing
        for series in (*self._series.values(), self.evaluations.series):
            series.began = None

    def take_timings(self) -> list[Timing]:
        return self.series.take_timings() + self.evaluations.series.take_timings()

    def mark_start(self, every_source: bool = False) -> None:
        for series in self._series.values() if every_source else (self.series,):
            series.mark_start()

    def advance(self, source: str) -> None:
        self._prefer(source)
        if source == self.source and not self.capturing:
            with self._lock:
                self.evaluations.end_pass()
                pauses, self.evaluations.pauses = self.evaluations.pauses, []
                if source != MODULE:
                    self.evaluations.end_training_step()
                self._on_step(self.series.end_step(self.workload.take(), self._stamp(), pauses))
                self.mark_start()

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """Of several optimizers one marks the steps, until it is gone or another steps twice without it."""
        self.captured_optimizer, self._optimizer_was_seen = self.capturing, True
        if id(optimizer) in self._other_optimizers or self._leading_optimizer() is None:
            self._leading_optimizer = ref(optimizer)
        if optimizer is self._leading_optimizer():
            self._other_optimizers.clear()
            self.advance(OPTIMIZER)
        else:
            self._other_optimizers.add(id(optimizer))

    def on_model(self, model: nn.Module, inputs: list[object]) -> None:
        self._eager_threads.add(threading.get_ident())
        if id(model) not in self._called or not self._optimizer_was_seen:
            self._forget_weightless()
            self._expect_optimizer(id(model), partial(_holds_any, model))
        self._on_outermost(id(model))
        if not self.capturing:
            self.evaluations.on_call(id(model), model.training, partial(self._trains, model))
        self.workload.add_call(type(model), inputs)

    def on_weightless(self, module: nn.Module, inputs: list[object]) -> None:
        """It is the model if the program has no other."""
        if _LOSS_OR_TRANSFORM.search(f"{type(module).__module__}.{type(module).__name__}"):
            return
        if not (self._called or id(module) in self._checked):
            self._checked.add(id(module))
            self.census.refresh()
            if not self.census.has_weights:
                self._series[MODULE] = self._new_series(_WEIGHTLESS)
        if self._series[MODULE].source == _WEIGHTLESS:
            self._on_outermost(id(module))
            self.workload.add_call(type(module), inputs)

    def on_compiled_call(self, function: int, inputs: list[object]) -> None:
        """A compiled function hides the modules that it calls."""
        self._compiled_threads.add(threading.get_ident())
        if not self._eager_threads:
            self._forget_weightless()
            self._expect_optimizer(function, bool)
            self._on_outermost(function)
            self.evaluations.on_call(function)
        self.workload.add_call(function, inputs)

    def on_replay(self, graph: object) -> None:
        if self.is_outermost():
            self.evaluations.end_pass()
            self._on_outermost(id(graph))
            self.workload.add_call(id(graph), [])

    def _stamp(self) -> Stamp | None:
        return Stamp.now() if self._timing and not self.capturing else None

    def _forget_weightless(self) -> None:
        if self._series[MODULE].source == _WEIGHTLESS:
            self._series[MODULE] = self._new_series(MODULE)
            self._called.clear()

    def _trains(self, model: nn.Module) -> bool:
        if id(model) not in self._is_trained:
            self.census.refresh()
            self._is_trained[id(model)] = _holds_any(model, set(map(id, self._trained_weights())))
        return self._is_trained[id(model)]

    def _prefer(self, source: str) -> None:
        if not self._window.steps_from:
            self.source = min(self.source, source, key=SOURCES.index)

    def _expect_optimizer(self, callee: int, trains_it: Callable[[set[int]], bool]) -> None:
        """A window cannot wait for the first optimizer step to learn that the model is being trained."""
        if self._optimizer_was_seen or self._window.steps_from or not self._window.follows_steps:
            return
        if self._weights_when_expected is not None:
            if self.source == OPTIMIZER and self._weights_version() != self._weights_when_expected:
                self.source = MODULE  # the optimizer is compiled, so its steps cannot be seen
        elif callee not in self._checked or self.series.number + 1 == self._window.skip:
            self.census.refresh()
            self._checked.add(callee)
            if trains_it(set(map(id, self._trained_weights()))):
                self._weights_when_expected = self._weights_version()
                self._prefer(OPTIMIZER)

    def _trained_weights(self) -> Iterable[Tensor]:
        with suppress(AttributeError, KeyError):  # an optimizer that is still being built
            for optimizer in self.census.optimizers():
                for group in optimizer.param_groups:
                    yield from group["params"]

    def _weights_version(self) -> int:
        return sum(each._version for each in self._trained_weights() if not each.is_inference())

    def _on_outermost(self, callee: int) -> None:
        """A step begins with a call that has already been made in this one, or with the one that began the first."""
        if self.capturing:
            return
        if not self._called:  # step 0 leaves out the start-up before the first call
            self._opener = callee
            self._series[MODULE].mark_start()
            self._series[OPTIMIZER].mark_start()
        elif callee in self._called or callee == self._opener:
            self._called.clear()
            self.advance(MODULE)
        self._called.add(callee)


def _holds_any(model: nn.Module, weights: set[int]) -> bool:
    return not weights.isdisjoint(map(id, model.parameters()))
