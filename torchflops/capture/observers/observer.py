"""What all observers share: every change is undone, and no failure of ours reaches the program."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import wraps
from types import ModuleType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import torch

from torchflops.capture.imports import when_imported
from torchflops.capture.interruptions import raise_if_the_programs

P = ParamSpec("P")
Function = TypeVar("Function", bound=Callable[..., Any])
Span = AbstractContextManager[object]


class Observer:
    def __init__(self, loss: str, notes: list[str]) -> None:
        """`loss` tells the user what the trace lacks without this observer."""
        self.active, self.undo = True, ExitStack()
        self._loss, self._notes = loss, notes

    def attach(self, watch: Callable[Concatenate[Self, P], object], *args: P.args, **kwargs: P.kwargs) -> Self:
        self.guarded(watch)(self, *args, **kwargs)
        return self

    def detach(self) -> None:
        self.active = False
        with suppress(Exception):
            self.undo.close()

    def step_aside(self, error: Exception) -> None:
        raise_if_the_programs(error)
        if self.active:
            self._notes.append(f"{self._loss} ({type(error).__name__}: {error}).")
            self.detach()

    def note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def guarded(self, function: Callable[P, object]) -> Callable[P, None]:
        """The function, made safe to call from the program, and inert once this observer is detached."""

        def run(*args: P.args, **kwargs: P.kwargs) -> None:
            try:
                if self.active:
                    function(*args, **kwargs)
            except Exception as error:
                self.step_aside(error)

        return run

    def patch(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner)[name]
        if callable(original) and callable(replacement):
            wraps(original)(replacement)
            if isinstance(owner, ModuleType):  # so that pickle finds it under this name
                replacement.__module__, replacement.__qualname__ = owner.__name__, name

        @self.undo.callback
        def restore() -> None:
            if vars(owner)[name] is replacement:  # or else the program has put its own patch over ours
                setattr(owner, name, original)

        setattr(owner, name, replacement)

    def before(self, owner: Any, name: str, observe: Callable[..., object]) -> None:
        """Calls `observe` with the arguments of each call of a function."""
        original, observe = getattr(owner, name), self.guarded(observe)

        def observed(*args: Any, **kwargs: Any) -> Any:
            observe(*args, **kwargs)
            return original(*args, **kwargs)

        self.patch(owner, name, never_compiled(observed))

    def around(self, owner: Any, name: str, span_of: Callable[..., Span | None]) -> None:
        """Each call of a function lies inside the span that its arguments give, if they give one."""
        self.patch(owner, name, self.spanned(getattr(owner, name), span_of))

    def spanned(self, function: Callable[..., Any], span_of: Callable[..., Span | None]) -> Callable[..., Any]:
        @never_compiled
        def observed(*args: Any, **kwargs: Any) -> Any:
            span = None
            try:
                span = span_of(*args, **kwargs) if self.active else None
            except Exception as error:
                self.step_aside(error)
            if span is None:
                return function(*args, **kwargs)
            with span:
                return function(*args, **kwargs)

        return observed

    def when_imported(self, name: str, then: Callable[[Any], object]) -> None:
        self.undo.callback(when_imported(name, self.guarded(then)))


def never_compiled(function: Function) -> Function:
    """For our code that can be entered inside a compiled call: Dynamo skips it, and all that it calls."""
    with suppress(AttributeError):  # then Dynamo looks at the function, finds no tensor work, and skips it
        eval_frame = torch._C._dynamo.eval_frame
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
