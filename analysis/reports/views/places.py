"""Where in the program the work was: by module, label and phase."""

import numpy as np

from torchflops.analysis.join.tables import PHASES, Ledger, Phase
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.views.grouping import grouped, innermost
from torchflops.analysis.reports.views.sheet import Columns, Sheet, View
from torchflops.columns import Groups

_TIMES: dict[Phase, Field] = {"forward": f.FORWARD_TIME, "backward": f.BACKWARD_TIME, "optimizer": f.OPTIMIZER_TIME}
_FLOPS = {phase: Field(f"{phase}_flops", f.WORK, phase, f"FLOPs in the {phase} phase") for phase in PHASES}
_SHOWN = [f.FLOPS, f.DURATION, f.TIME_PCT, *_TIMES.values(), f.TFLOPS, f.PEAK_PCT]


def _with_phases(ledger: Ledger, key: Field) -> Sheet:
    """Each launch counts for its innermost module or label alone, so the rows add up to the total."""
    groups = Groups.of(ledger.columns[key.name].distinct())
    inside = {phase: ledger.phase.isin(phase) for phase in PHASES}
    phases: Columns = {
        **{_TIMES[phase]: groups.sum(ledger.duration_ns * rows) / 1000 for phase, rows in inside.items()},
        **{_FLOPS[phase]: groups.sum(np.where(rows, ledger.flops, 0)) for phase, rows in inside.items()},
    }
    return grouped(ledger, key, extra=lambda _: phases)


MODULE_VIEW = View(
    "module", "Innermost module", lambda subject: _with_phases(subject.ledger, f.MODULE), [f.MODULE, *_SHOWN], "Modules"
)
LABEL_VIEW = View(
    "label",
    "Innermost label or region",
    lambda subject: _with_phases(subject.ledger.assign(label=innermost(subject.ledger.labels)), f.LABEL),
    [f.LABEL, *_SHOWN],
    "Labels",
)
PHASE_VIEW = View(
    "phase",
    "Forward, backward and optimizer",
    lambda subject: grouped(subject.ledger, f.PHASE),
    [f.PHASE, f.FLOPS, f.DURATION, f.TIME_PCT, f.TFLOPS, f.PEAK_PCT],
    None,
)
