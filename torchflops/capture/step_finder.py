"""Finds a program's steps: from `recording.step()`, or else the optimizer, or else the outermost call."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import CodeType, FrameType, ModuleType

from torch import nn
from torch.optim.optimizer import Optimizer

from torchflops.capture.dynamo import never_compiled, patch_unseen
from torchflops.capture.module_names import ModuleNames, instances
from torchflops.capture.modules import ModuleWatcher
from torchflops.capture.patching import before, when_imported
from torchflops.capture.step_series import StepSeries
from torchflops.capture.window import MANUAL, MODULE, OPTIMIZER, SOURCES, Window


class StepFinder:
    """Calls `on_step` with each new step's number, between that step and the last."""

    def __init__(self, undo: ExitStack, window: Window, on_step: Callable[[int], None]) -> None:
        self.source = MANUAL if window.schedule else window.steps_from or MODULE
        self.timing = True
        """Until the profiler first starts, which can slow a process even after it stops."""
        self.capturing = self.captured_optimizer = False
        self._window, self._on_step, self._lock = window, on_step, threading.RLock()
        self._series = {source: StepSeries(source) for source in SOURCES}
        self._called: set[int] = set()
        self._leading_optimizer: int | None = None
        self._other_optimizers: set[int] = set()
        self._optimizer_is_compiled = self._model_was_called = False
        self._checked: set[tuple[int, int]] = set()
        modules, self._optimizers = instances(undo, nn.Module, Optimizer)
        has_unprofiled_steps = bool(window.skip or window.schedule or window.delay)
        self._modules = ModuleWatcher(undo, ModuleNames(modules), self._on_model, has_unprofiled_steps)

        @never_compiled
        def after_step(optimizer: Optimizer) -> None:
            if not _has_twin_above(sys._getframe(1)):  # as when a subclass calls super().step()
                self._on_optimizer(id(optimizer))

        def watch_compiler(dynamo: ModuleType) -> None:
            before(undo, dynamo.convert_frame, "_compile", self._on_compile)
            before(undo, dynamo.eval_frame, "_callback_from_stance", self._on_compiled_call)

        # torch calls this empty method after each step. Compiled code would guard on a registered hook.
        patch_unseen(undo, Optimizer, "_optimizer_step_code", after_step)
        when_imported(undo, "torch._dynamo", watch_compiler)

    @property
    def series(self) -> StepSeries:
        return self._series[self.source]

    def mark_start(self, every_source: bool = False) -> None:
        for series in self._series.values() if every_source else (self.series,):
            series.mark_start()

    def advance(self, source: str) -> None:
        self._prefer(source)
        if source == self.source and not self.capturing:
            with self._lock:
                fingerprint, self._modules.fingerprint = self._modules.fingerprint, 0
                self._on_step(self.series.end_step(fingerprint, self.timing))
                self.mark_start()

    def on_replay(self, graph: object) -> None:
        if self._modules.is_outermost():
            self._on_outermost(id(graph))

    def _prefer(self, source: str) -> None:
        if not self._window.steps_from and not (source == OPTIMIZER and self._optimizer_is_compiled):
            self.source = min(self.source, source, key=SOURCES.index)

    def _on_optimizer(self, optimizer: int) -> None:
        """Of several optimizers one marks the steps, until it is gone or another steps twice without it."""
        self.captured_optimizer = self.capturing
        if optimizer in self._other_optimizers or self._leading_optimizer not in self._optimizers:
            self._leading_optimizer = optimizer
        if optimizer == self._leading_optimizer:
            self._other_optimizers.clear()
            self.advance(OPTIMIZER)
        else:
            self._other_optimizers.add(optimizer)

    def _on_compile(self, code: CodeType, *_: object, **__: object) -> None:
        """A compiled optimizer's steps cannot be seen."""
        if code.co_filename == Optimizer.profile_hook_step.__code__.co_filename:
            self._optimizer_is_compiled = True
            self.source = MODULE if self.source == OPTIMIZER else self.source

    def _on_model(self, model: nn.Module) -> None:
        self._model_was_called = True
        # A window cannot wait for the first optimizer step to learn that the model is being trained.
        if self._window.follows_steps and (state := (id(model), len(self._optimizers))) not in self._checked:
            self._checked.add(state)
            with suppress(AttributeError, KeyError):  # an optimizer that is still being built
                groups = (group for each in list(self._optimizers.values()) for group in each.param_groups)
                if {id(each) for group in groups for each in group["params"]} & set(map(id, model.parameters())):
                    self._prefer(OPTIMIZER)
        self._on_outermost(id(model))

    def _on_compiled_call(self, compiler: object) -> None:
        """A compiled function hides the modules that it calls."""
        if compiler and not self._model_was_called and self._modules.is_outermost():
            if self._window.follows_steps and self._optimizers:
                self._prefer(OPTIMIZER)
            self._on_outermost(id(compiler))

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

    @property
    def last_step_is_open(self) -> bool:
        """Only the next call ends a step that a call began."""
        return self.source == MODULE and bool(self._called)


def _has_twin_above(frame: FrameType) -> bool:
    above = frame.f_back
    while above and above.f_code is not frame.f_code:
        above = above.f_back
    return above is not None
