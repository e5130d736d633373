"""Hardware counts beside the modelled or declared FLOPs of the same launches."""

import numpy as np

from torchflops.analysis.join.counters import COUNTED_PAIRS
from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.metrics.ledger import ratio
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.grouping import grouped, or_none
from torchflops.analysis.reports.views.sheet import Columns, Sheet, View
from torchflops.columns import Column, Groups
from torchflops.names import UNIT_TITLES

_COUNTED = Field("counted_flops", f.WORK, "counted", "The hardware's count on the unit that did the most")
_MODELLED = Field("model_flops", f.WORK, "model", "The count from shapes, or as declared")
_RATIO = Field("counted_over_model", f.RATIO, "counted over model", "Above 1 where tiles are padded")
_ON_UNITS = [
    Field(f"{unit}_{precision}_flops", f.WORK, f"{UNIT_TITLES[unit]} {precision}", "The hardware's count there")
    for unit, precision in COUNTED_PAIRS
]
_KEYS = (f.KERNEL, f.OP, f.UNIT, f.PRECISION)


def _build(subject: Subject) -> Sheet:
    ledger = subject.ledger[~subject.ledger.counters.isin(None)]
    groups = Groups.of(*(ledger.columns[key.name].distinct() for key in _KEYS), ledger.basis.distinct())

    def on_unit(index: int) -> Column:
        return groups.sum(ledger.counters.map(lambda each: each and each.flops[index]).array() * ledger.launches)

    def extra(table: Ledger) -> Columns:
        modelled = ~table.basis.isin("counted", "unknown") & (table.flops != 0)
        return {
            _COUNTED: table.counted_flops,
            _MODELLED: or_none(table.flops, modelled),
            _RATIO: np.where(modelled, ratio(table.counted_flops, table.flops), np.nan),
            **{field: on_unit(index) for index, field in enumerate(_ON_UNITS)},
        }

    return grouped(ledger, *_KEYS, also_by=("basis",), extra=extra)


COUNTERS_VIEW = View(
    "counters",
    "Kernel whose hardware counters were read",
    _build,
    [f.KERNEL, f.OP, f.UNIT, f.PRECISION, f.LAUNCHES, _COUNTED, _MODELLED, f.FLOPS_BASIS, _RATIO, f.DURATION, f.BYTES],
    "Hardware counters",
)
