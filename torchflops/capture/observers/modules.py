"""Marks each eager module call, and tells of each call that no module made.

Global forward hooks would be simpler, but compiled code guards on them, so adding one recompiles it.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd import profiler

from torchflops.capture.lines import mark_line, with_line
from torchflops.capture.observers.callers import Callers
from torchflops.capture.observers.compiler import EagerOnly, own_code
from torchflops.capture.observers.observer import Observer, Span
from torchflops.capture.steps.finder import StepFinder
from torchflops.capture.steps.module_names import ModuleNames

_SEQUENTIAL = nn.Sequential.forward.__code__


def _module_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Module.__call__`, and so adds no frame to the program's stack."""
    call = self._call_impl if self._compiled_call_impl is None else self._compiled_call_impl
    if torch.compiler.is_dynamo_compiling():  # torch.export traces without calling a compiled function
        return call(*args, **kwargs)
    observe: Any = "the observer's callback"
    if (mark := observe(self, args, kwargs)) is None:
        return call(*args, **kwargs)
    with mark:
        return call(*args, **kwargs)


def follow_modules(observer: Observer, eager: EagerOnly, observe: Callable[..., Span | None]) -> None:
    """`observe` gets each module with its args and kwargs, and may give a span for the call. It must not raise."""
    if own_code(nn.Module.__call__).co_names != ("_compiled_call_impl", "_call_impl"):
        raise NotImplementedError("Module.__call__ is not the function that this release knows")
    eager.swap(observer, nn.Module.__call__, _module_call, observe)


def watch_modules(
    observer: Observer,
    eager: EagerOnly,
    steps: StepFinder,
    callers: Callers,
    on_work: Callable[[], None],
    has_begun: Callable[[], bool],
) -> None:
    new_mark, add_input = torch._C._profiler._RecordFunctionFast, steps.workload.add_input
    names, nesting = ModuleNames(steps.census), steps.nesting
    known, on_return = names.known, observer.guarded(steps.evaluations.on_return)
    after_pass = observer.guarded(callers.on_return)

    class Outermost:
        def __init__(self, mark: Span | None) -> None:
            self._mark = mark

        def __enter__(self) -> None:
            if self._mark:
                self._mark.__enter__()
            nesting.inside = True

        def __exit__(self, *error: Any) -> None:
            nesting.inside = False
            if self._mark:
                self._mark.__exit__(*error)
            after_pass()
            on_return()

    def observe(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Span | None:
        try:
            entry = known.get(id(module))
            _, marker, has_weights, has_line = entry if entry and entry[0]() is module else names.learn(module)
            if (outermost := not nesting.inside) and steps.is_outermost():
                if has_weights:
                    on_work()
                    steps.on_model(module, [*args, *kwargs.values()])
                    callers.on_model(module)
                elif has_begun():
                    steps.on_weightless(module, [*args, *kwargs.values()])
            elif args:
                add_input(args[0])
            mark = None
            if profiler._is_profiler_enabled and observer.active:
                caller = sys._getframe(1).f_back
                if outermost:
                    mark_line(caller)
                in_known_place = has_line or (caller and caller.f_code is _SEQUENTIAL and not outermost)
                mark = new_mark(marker if in_known_place else with_line(marker, caller))
            return Outermost(mark) if outermost else mark
        except Exception as error:
            observer.step_aside(error)
            return None

    follow_modules(observer, eager, observe)
