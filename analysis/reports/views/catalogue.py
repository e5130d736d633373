"""Every view, in the order in which the page and the help show them."""

from collections.abc import Sequence
from numbers import Integral

from torchflops.analysis.reports.views.bench import BENCH_VIEW
from torchflops.analysis.reports.views.collectives import COLLECTIVE_VIEW
from torchflops.analysis.reports.views.combined import combined
from torchflops.analysis.reports.views.counters import COUNTERS_VIEW
from torchflops.analysis.reports.views.gap import GAP_VIEW
from torchflops.analysis.reports.views.launches import LAUNCH_VIEW
from torchflops.analysis.reports.views.places import CLASS_VIEW, LABEL_VIEW, LINE_VIEW, PHASE_VIEW, module_view
from torchflops.analysis.reports.views.precision import PRECISION_VIEW
from torchflops.analysis.reports.views.ranks import RANK_VIEW
from torchflops.analysis.reports.views.sheet import Tree, View
from torchflops.analysis.reports.views.steps import STEP_VIEW
from torchflops.analysis.reports.views.work import CATEGORY_VIEW, KERNEL_VIEW, OP_VIEW, SHAPE_VIEW
from torchflops.errors import TorchflopsError

_ALL = (
    *(PRECISION_VIEW, CATEGORY_VIEW, OP_VIEW, SHAPE_VIEW, GAP_VIEW, KERNEL_VIEW, COUNTERS_VIEW),
    *(module_view(Tree(fold=True)), CLASS_VIEW, LINE_VIEW, LABEL_VIEW, PHASE_VIEW),
    *(STEP_VIEW, RANK_VIEW, COLLECTIVE_VIEW, LAUNCH_VIEW, BENCH_VIEW),
)
VIEWS = {view.name: view for view in _ALL}


def views_named(names: str | Sequence[str], tree: Tree) -> list[View]:
    """From a list, or from text with commas."""
    text = names if isinstance(names, str) else ",".join(map(str, names))
    wanted = dict.fromkeys(name.strip().lower() for name in text.split(",") if name.strip()) or [text]
    if unknown := [name for name in wanted if name not in VIEWS]:
        raise TorchflopsError(f"unknown view {unknown[0]!r}; choose from {', '.join(VIEWS)}")
    if tree.depth is not None and not (isinstance(tree.depth, Integral) and tree.depth > 0 and "module" in wanted):
        raise TorchflopsError("--depth takes a whole number from 1 up, and needs --by module")
    return [module_view(tree) if name == "module" else VIEWS[name] for name in wanted]


def check_splits(views: Sequence[View], use: str, but_for: str = "") -> None:
    if apart := [view.name for view in views if not view.split or view.name == but_for]:
        others = ", ".join(name for name, view in VIEWS.items() if view.split and name != but_for)
        raise TorchflopsError(f"the {apart[0]} view cannot be {use}; these can: {others}")


def view_named(names: str | Sequence[str], depth: int | None = None, fold: bool = False) -> View:
    if len(views := views_named(names, tree := Tree(depth, fold))) == 1:
        return views[0]
    check_splits(views, "combined")
    return combined(views, tree)
