"""Names each module by its path in its model. Nothing here keeps a module alive."""

import gc
from collections import Counter
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

from torch import jit, nn

from torchflops import markers
from torchflops.capture.dynamo import patch_unseen


class Known(NamedTuple):
    module: ref[nn.Module]
    marker: str
    has_weights: bool


def instances(undo: ExitStack, *kinds: type) -> list[WeakValueDictionary[int, Any]]:
    """For each class, its live objects: those that exist now, and those made until `undo` closes."""
    existing = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    return [_tracked(undo, kind, existing) for kind in kinds]


def _tracked(undo: ExitStack, kind: Any, existing: list[Any]) -> WeakValueDictionary[int, Any]:
    alive, initialise = (
        WeakValueDictionary({id(each): each for each in existing if isinstance(each, kind)}),
        kind.__init__,
    )

    @wraps(initialise)
    def noted(new: Any, /, *args: Any, **kwargs: Any) -> None:
        initialise(new, *args, **kwargs)
        alive[id(new)] = new

    patch_unseen(undo, kind, "__init__", noted)
    return alive


class ModuleNames:
    def __init__(self, alive: WeakValueDictionary[int, nn.Module]) -> None:
        self.known: dict[int, Known] = {}
        self._alive = alive
        self._roots: dict[int, tuple[str, str]] = {}
        self._titles = Counter[str]()

    def learn(self, module: nn.Module) -> Known:
        # Modules override nearly everything, and whatever one does, the program must go on.
        with suppress(Exception):
            self._name_all(self._root_of(module) if _has_weights(module) else module)
        if not self._knows(module):
            self.known[id(module)] = Known(ref(module), markers.encode("module", type(module).__name__), False)
        return self.known[id(module)]

    def _knows(self, module: nn.Module) -> bool:
        return id(module) in self.known and self.known[id(module)].module() is module

    def _root_of(self, module: nn.Module) -> nn.Module:
        """A model is not always called itself, as with `generate` and `training_step`."""
        parents = {id(child): each for each in list(self._alive.values()) for child in _children(each)}
        while id(module) in parents:
            module = parents.pop(id(module))
        return module

    def _name_all(self, root: nn.Module) -> None:
        title, prefix = type(dict(root.named_children()).get("_orig_mod", root)).__name__, ""
        if self._knows(root):
            title, prefix = self._roots.get(id(root), (title, ""))
        elif _has_weights(root):
            self._titles[title] += 1
            title += f"#{self._titles[title]}" * (self._titles[title] > 1)
            prefix = f"{title}." * bool(self._roots)  # a second model's paths must not mix with the first's
            self._roots[id(root)] = title, prefix
        for path, each in root.named_modules():
            if not self._knows(each):
                path = ".".join(part for part in path.split(".") if part != "_orig_mod")
                marker = markers.encode("module", prefix + path if path else title)
                self.known[id(each)] = Known(ref(each), marker, _has_weights(each))


def _children(module: nn.Module) -> list[nn.Module]:
    children = vars(module).get("_modules")
    return list(children.values()) if isinstance(children, dict) else []


def _has_weights(module: nn.Module) -> bool:
    """Tells a model from a loss or a transform. Frozen and quantised models hide their parameters."""
    if isinstance(module, jit.ScriptModule) or next(module.parameters(), None) is not None:
        return True
    return any("_packed_params" in name for name, _ in module.named_modules())
