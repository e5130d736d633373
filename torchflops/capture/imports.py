"""Waits for the program to import a module, so that we never load one first."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType


def when_imported(name: str, then: Callable[[ModuleType], object]) -> Callable[[], None]:
    """Calls `then` with the module: now if it is loaded, or else once it is. Returns the way to stop waiting."""
    watcher = _ImportWatcher(name, then)
    if name in sys.modules:
        __import__(name)  # this waits if another thread is still importing it
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.remove


class _ImportWatcher:
    def __init__(self, name: str, then: Callable[[ModuleType], object]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                if self in sys.meta_path and module.__name__ == name:
                    self.remove()
                    self._then(module)

            setattr(loader, "exec_module", execute_and_tell)  # noqa: B010
        return spec

    def remove(self) -> None:
        if self in sys.meta_path:  # another thread's import may be walking the list, so it is replaced
            sys.meta_path = [each for each in sys.meta_path if each is not self]
