"""Names for the places of a program: modules rolled up and folded, lines, and work outside any module."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from torchflops.analysis.join.tables import Ledger
from torchflops.columns import Coded, apply

_NUMBERED = re.compile(r"(?<=[A-Za-z\d])_\d+(?=\.|$)")  # a stock trace numbers the instances of each class
_ALIKE = 0.5


def module_names(ledger: Ledger, depth: int | None = None, fold: bool = False) -> Coded[str]:
    modules = ledger.module
    if fold:
        folded = folded_paths(ledger)
        modules = modules.map(lambda path: path and folded[path])
    models = set(ledger.model.values)

    def rolled_up(path: str | None) -> str | None:
        parts = (path or "").split(".")
        return path and ".".join(parts[: depth and depth + (parts[0] in models)])

    return or_else_its_kind(ledger, modules.map(rolled_up))


def or_else_its_kind(ledger: Ledger, names: Coded[str | None], otherwise: str = "") -> Coded[str]:
    """In brackets, what the work without a module is."""
    otherwise = otherwise or ("outside modules" if ledger.module.test(bool).any() else "no modules in the trace")

    def name(own: str | None, module: str | None, category: str, copies: bool, phase: str, construct: str) -> str:
        if own or module:
            return own or "(class not recorded)"
        if category == "collectives" or copies:
            return "(host copies)" if copies else "(communication)"
        if phase == "optimizer":
            return "(optimizer)"
        return f"({construct if construct in ('compiled code', 'loss', 'gradient accumulation') else otherwise})"

    return apply(name, names, ledger.module, ledger.category, ledger.is_host_copy, ledger.phase, ledger.construct)


def with_lines(ledger: Ledger) -> Ledger:
    return ledger.assign(
        line=ledger.source.map(lambda source: source.line if source else "(no line recorded)"),
        function=ledger.source.map(lambda source: source and source.function),
    )


def enclosing(path: str) -> Iterable[str]:
    """The path, and those of the modules that hold it."""
    parts = path.split(".")
    return (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def folded_paths(ledger: Ledger) -> dict[str, str]:
    """Each module's path, with `*` for the number of a layer that its siblings repeat."""
    classes = {
        path: kind for path, kind in apply(lambda *pair: pair, ledger.module, ledger.module_class).values if path
    }
    contents = defaultdict[str, defaultdict[str, set[tuple[str, str | None]]]](lambda: defaultdict(set))
    for path, kind in classes.items():
        for layer in enclosing(path):
            parent, _, name = layer.rpartition(".")
            if name.isdecimal():
                contents[parent][layer].add((path.removeprefix(layer), kind))
    repeated = {layer for siblings in contents.values() for layer in _repeated(siblings)}
    instances = Counter(_NUMBERED.sub("", part) for part in {part for path in classes for part in path.split(".")})

    def part(layer: str) -> str:
        name = layer.rpartition(".")[2]
        is_instance = is_stock and instances[_NUMBERED.sub("", name)] > 1
        return "*" if layer in repeated else _NUMBERED.sub("_*", name) if is_instance else name

    is_stock = all(_NUMBERED.sub("", path.rpartition(".")[2]) == kind for path, kind in classes.items())
    return {path: ".".join(map(part, enclosing(path))) for path in classes}


def _repeated(siblings: dict[str, set[tuple[str, str | None]]]) -> list[str]:
    """Those much like the commonest. Layers with nothing inside, as in a small Sequential, fold only all together."""
    usual = Counter(map(frozenset, siblings.values())).most_common(1)[0][0]
    alike = [layer for layer, own in siblings.items() if len(own & usual) >= _ALIKE * len(own | usual)]
    if not any(inside for inside, _ in usual):
        return alike if 1 < len(alike) == len(siblings) and all(kind for _, kind in usual) else []
    return alike if len(alike) > 1 else []
