"""Every view, in the order in which the page and the help show them."""

from torchflops.analysis.reports.views.bench import BENCH_VIEW
from torchflops.analysis.reports.views.counters import COUNTERS_VIEW
from torchflops.analysis.reports.views.gap import GAP_VIEW
from torchflops.analysis.reports.views.launches import LAUNCH_VIEW
from torchflops.analysis.reports.views.places import LABEL_VIEW, MODULE_VIEW, PHASE_VIEW
from torchflops.analysis.reports.views.precision import PRECISION_VIEW
from torchflops.analysis.reports.views.ranks import RANK_VIEW
from torchflops.analysis.reports.views.sheet import View
from torchflops.analysis.reports.views.steps import STEP_VIEW
from torchflops.analysis.reports.views.work import CATEGORY_VIEW, KERNEL_VIEW, OP_VIEW, SHAPE_VIEW
from torchflops.errors import TorchflopsError

_ALL = (
    *(PRECISION_VIEW, CATEGORY_VIEW, OP_VIEW, SHAPE_VIEW, GAP_VIEW, KERNEL_VIEW, COUNTERS_VIEW),
    *(MODULE_VIEW, LABEL_VIEW, PHASE_VIEW, STEP_VIEW, RANK_VIEW, LAUNCH_VIEW, BENCH_VIEW),
)
VIEWS = {view.name: view for view in _ALL}


def view_named(name: str) -> View:
    if name not in VIEWS:
        raise TorchflopsError(f"unknown view {name!r}; choose from {', '.join(VIEWS)}")
    return VIEWS[name]
