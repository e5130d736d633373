"""Follows calls of compiled functions, and keeps the other observers out of torch.compile's sight.

Dynamo guards on every function that it traces through. So an observer never replaces such a function: it swaps the
function's code, and torch's own code is back in place for the whole of each compiled call. What Dynamo traces and
what its guards later check are then both exactly what they would be without us.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import RLock, get_ident
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torchflops.capture.observers.observer import Observer, Span

_CALLBACK = "the observer's callback"
"""In a template, a local variable that is set to this text holds the callback instead."""


class _Swap(NamedTuple):
    owner: "EagerOnly"
    callback: Callable[..., Span | None]
    users: set[int]


class _Swapped:
    """A function, and all who follow it: a recording and a meter may both."""

    def __init__(self, function: FunctionType, template: CodeType) -> None:
        self.original, self._function, self._template = function.__code__, function, template
        self._swaps: list[_Swap] = []
        self._codes: dict[tuple[object, ...], CodeType] = {}

    def add(self, swap: _Swap) -> None:
        self._swaps = [*self._swaps, swap]

    def remove(self, swap: _Swap) -> None:
        self._swaps, self._codes = [each for each in self._swaps if each is not swap], {}
        self.settle()

    def settle(self) -> None:
        callbacks = tuple([callback for owner, callback, users in self._swaps if owner.allows(users)])
        if callbacks and callbacks not in self._codes:
            callback = callbacks[0] if len(callbacks) == 1 else partial(_call_all, callbacks)
            constants = tuple(callback if each == _CALLBACK else each for each in self._template.co_consts)
            self._codes[callbacks] = self._template.replace(co_consts=constants, co_name=self.original.co_name)
        self._function.__code__ = self._codes.get(callbacks, self.original)


_swapped: dict[FunctionType, _Swapped] = {}
_settling = {os.getpid(): RLock()}
"""A fork may have left another process's locked."""


def own_code(function: Any) -> CodeType:
    return _swapped[function].original if function in _swapped else function.__code__


def _lock() -> RLock:
    return _settling.get(os.getpid()) or _settling.setdefault(os.getpid(), RLock())


def _settle() -> None:
    with _lock():
        for each in _swapped.values():
            each.settle()


def _call_all(callbacks: tuple[Callable[..., Span | None], ...], *args: Any) -> Span | None:
    spans = [span for callback in callbacks if (span := callback(*args))]
    return _nested(spans) if spans else None


@contextmanager
def _nested(spans: list[Span]) -> Iterator[None]:
    with ExitStack() as stack:
        for span in spans:
            stack.enter_context(span)
        yield


class EagerOnly:
    def __init__(self) -> None:
        self._compiled_calls: dict[int, int] = {}
        """For each thread that is inside a compiled function, the frame that entered it."""
        self._allowed = False

    def swap(self, observer: Observer, function: Any, template: Any, callback: Callable[..., Any]) -> set[int]:
        """Outside compiled calls, the function runs the template's code, with its own globals.

        Code is shared by all threads. Once the caller has added threads to the returned set, compiled calls on
        other threads leave this swap in place.
        """
        swap = _Swap(self, callback, set())

        @observer.undo.callback
        def restore() -> None:
            with _lock():
                _swapped[function].remove(swap)

        with _lock():
            _swapped.setdefault(function, _Swapped(function, template.__code__)).add(swap)
            _settle()
        return swap.users

    @property
    def in_compiled_call(self) -> bool:
        return bool(self._compiled_calls)

    def allows(self, users: set[int]) -> bool:
        return self._allowed and not (self._compiled_calls.keys() & users if users else self._compiled_calls)

    def watch(
        self, observer: Observer, on_compiled_call: Callable[[int, FrameType], None], on_return: Callable[[], object]
    ) -> None:
        """Before eager code calls a compiled function, `on_compiled_call` gets its number and its wrapper's frame."""
        calls = self._compiled_calls

        @observer.guarded
        def enter(compiler: object, frame: FrameType) -> None:
            on_compiled_call(id(compiler), frame)
            calls[get_ident()] = id(frame)
            _settle()

        @observer.guarded
        def leave() -> None:
            del calls[get_ident()]
            _settle()
            on_return()

        def watch_dynamo(dynamo: ModuleType) -> None:
            # A compiled function's wrapper calls this as it begins and ends, both times with Dynamo switched off.
            original = dynamo.eval_frame._maybe_set_eval_frame

            def switch(compiler: object) -> object:
                caller: Any = sys._getframe(1)
                while caller.f_code is switch.__code__:  # another observer's
                    caller = caller.f_back
                if calls and (entered_by := calls.get(get_ident())):
                    if entered_by == id(caller):
                        leave()
                elif compiler is not None:
                    enter(compiler, caller)
                return original(compiler)

            observer.patch(dynamo.eval_frame, "_maybe_set_eval_frame", switch)

        observer.undo.callback(self._allow, False)
        self._allow(True)
        observer.when_imported("torch._dynamo", watch_dynamo)

    def _allow(self, allowed: bool) -> None:
        self._allowed = allowed
        _settle()
