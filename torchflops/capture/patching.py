"""Temporary changes to other modules, each undone when its ExitStack closes."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def patch(undo: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, replacement)


def before(undo: ExitStack, owner: Any, name: str, observe: Callable[..., object]) -> None:
    """Calls `observe` with the arguments of each call of a function."""
    original = getattr(owner, name)

    def observed(*args: Any, **kwargs: Any) -> Any:
        observe(*args, **kwargs)
        return original(*args, **kwargs)

    patch(undo, owner, name, observed)


def when_imported(
    undo: ExitStack,
    name: str,
    then: Callable[[ModuleType], object],
    during: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> None:
    """Calls `then` with the module: now if it is loaded, or else after the program imports it inside `during()`."""
    if name in sys.modules:
        then(importlib.import_module(name))  # this waits if another thread is still importing it
        return
    finder = _ImportWatcher(name, then, during)
    sys.meta_path.insert(0, finder)
    undo.callback(finder.remove)


class _ImportWatcher:
    def __init__(self, name: str, then: Callable[[ModuleType], object], during: Callable[[], Any]) -> None:
        self._name, self._then, self._during, self._searching = name, then, during, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                with self._during():
                    execute(module)
                if self in sys.meta_path:
                    self.remove()
                    self._then(module)

            setattr(loader, "exec_module", execute_and_tell)  # noqa: B010
        return spec

    def remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)
