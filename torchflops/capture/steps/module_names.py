"""Names each module by its path in its model. Nothing here keeps a module alive."""

from collections import Counter
from typing import NamedTuple
from weakref import ref

from torch import jit, nn

from torchflops import markers
from torchflops.capture.interruptions import raise_if_the_programs
from torchflops.capture.lines import definition_of
from torchflops.capture.steps.census import Census


class Known(NamedTuple):
    module: ref[nn.Module]
    marker: str
    has_weights: bool
    has_line: bool
    """Otherwise the marker is to get the line of each call."""


class ModuleNames:
    def __init__(self, census: Census) -> None:
        self.known: dict[int, Known] = {}
        self._census = census
        self._roots: dict[int, tuple[str, str]] = {}
        self._titles = Counter[str]()

    def learn(self, module: nn.Module) -> Known:
        try:
            self._name_all(self._census.root_of(module) if has_any_weights(module) else module)
        except Exception as error:  # modules override nearly everything
            raise_if_the_programs(error)
        if not self._knows(module):
            self.known[id(module)] = _known(module, type(module).__name__, False)
        return self.known[id(module)]

    def _knows(self, module: nn.Module) -> bool:
        return id(module) in self.known and self.known[id(module)].module() is module

    def _name_all(self, root: nn.Module) -> None:
        title, prefix = type(dict(root.named_children()).get("_orig_mod", root)).__name__, ""
        if self._knows(root):
            title, prefix = self._roots.get(id(root), (title, ""))
        elif has_any_weights(root):
            self._titles[title] += 1
            title += f"#{self._titles[title]}" * (self._titles[title] > 1)
            prefix = f"{title}." * bool(self._roots)  # a second model's paths must not mix with the first's
            self._roots[id(root)] = title, prefix
        for path, each in root.named_modules():
            if not self._knows(each):
                path = ".".join(part for part in path.split(".") if part != "_orig_mod")
                self.known[id(each)] = _known(each, prefix + path if path else title, has_any_weights(each))


def _known(module: nn.Module, name: str, has_weights: bool) -> Known:
    kind = type(dict(vars(module).get("_modules", {}).items()).get("_orig_mod", module))
    line = definition_of(type(module))
    marker = markers.encode("module", name, **{"class": kind.__name__}, **line)
    return Known(ref(module), marker, has_weights, bool(line))


def has_any_weights(module: nn.Module) -> bool:
    """Tells a model from a loss or a transform. Frozen and quantised models hide their parameters."""
    if isinstance(module, jit.ScriptModule) or next(module.parameters(), None) is not None:
        return True
    return any("_packed_params" in name for name, _ in module.named_modules())
