"""Finds a program's steps: from `recording.step()`, or else the optimizer, or else the outermost call."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from weakref import ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchflops.capture.steps.census import Census
from torchflops.capture.steps.series import StepSeries
from torchflops.capture.window import MANUAL, MODULE, OPTIMIZER, SOURCES, Window


class _Nesting(threading.local):
    inside = False
    """Of a module call."""


class StepFinder:
    """Calls `on_step` with each new step's number, between that step and the last."""

    def __init__(self, window: Window, on_step: Callable[[int], None]) -> None:
        self.source = MANUAL if window.schedule else window.steps_from or MODULE
        self.census, self.nesting = Census(), _Nesting()
        self.timing = True
        """Until the profiler first starts, which can slow a process even after it stops."""
        self.fingerprinting = bool(window.skip or window.schedule or window.delay)
        self.capturing = self.captured_optimizer = False
        self._window, self._on_step, self._lock = window, on_step, threading.RLock()
        self._series = {source: StepSeries(source) for source in SOURCES}
        self._fingerprint = 0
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

    def note(self, value: object) -> None:
        """Adds a module's input to the step's fingerprint. Equal work gives an equal one."""
        if type(value) is Tensor and not value.is_nested:
            self._fingerprint = hash((self._fingerprint, value.shape, value.dtype, value.requires_grad))

    def mark_start(self, every_source: bool = False) -> None:
        for series in self._series.values() if every_source else (self.series,):
            series.mark_start()

    def advance(self, source: str) -> None:
        self._prefer(source)
        if source == self.source and not self.capturing:
            with self._lock:
                fingerprint, self._fingerprint = self._fingerprint, 0
                self._on_step(self.series.end_step(fingerprint, self.timing))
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

    def on_model(self, model: nn.Module) -> None:
        self._eager_threads.add(threading.get_ident())
        self._expect_optimizer(id(model), lambda held: not held.isdisjoint(map(id, model.parameters())))
        self._on_outermost(id(model))

    def on_compiled_call(self, function: int) -> None:
        """A compiled function hides the modules that it calls."""
        if not self.is_outermost():
            return
        self._compiled_threads.add(threading.get_ident())
        if not self._eager_threads:
            self._expect_optimizer(function, bool)
            self._on_outermost(function)

    def on_replay(self, graph: object) -> None:
        if self.is_outermost():
            self._on_outermost(id(graph))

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
        """A step begins when something is called that has already been called in this one."""
        if self.capturing:
            return
        if not self._called:  # step 0 leaves out the start-up before the first call
            self._series[MODULE].mark_start()
            self._series[OPTIMIZER].mark_start()
        elif callee in self._called:
            self._called.clear()
            self.advance(MODULE)
        self._called.add(callee)
