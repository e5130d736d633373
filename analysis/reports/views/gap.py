"""For each shape with a peak, the parts of its time."""

import numpy as np

from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.metrics.gap import kernel_parts
from torchflops.analysis.metrics.ledger import above_peak_by_a_bound, peak_pct, summed
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.grouping import by_call
from torchflops.analysis.reports.views.sheet import Columns, Sheet, View
from torchflops.columns import Array, Mask

_AT_PEAK = Field("at_peak_us", f.TIME, "at peak", "What the FLOPs would take at the dense peak")
_CLOCK = Field("clock_us", f.TIME, "clock", "Lost to a clock that throttling held down")
_MEMORY = Field("memory_us", f.TIME, "memory", "What the bytes take at full bandwidth, beyond the time at peak")
_PADDING = Field("padding_us", f.TIME, "padding", "Spent on the padding of part-filled tiles")
_WAVE = Field("wave_us", f.TIME, "wave", "Lost to SMs that the last wave of tiles left idle")
_REMAINDER = Field("remainder_us", f.TIME, "remainder", "What the other parts do not explain")
_HELPERS = Field("helpers_us", f.TIME, "helpers", "The call's kernels that do no dense arithmetic")
KEYS = (f.SHAPE, f.OP, f.UNIT, f.PRECISION)


def has_a_gap(table: Ledger) -> Mask:
    return (table.rated_ns == table.math_ns) & (table.rated_ns > 0) & ~above_peak_by_a_bound(table)


def parts(table: Ledger) -> dict[Field, Array]:
    times = *kernel_parts(table).values(), table.call_ns - table.math_ns
    return dict(zip((_AT_PEAK, _CLOCK, _MEMORY, _PADDING, _WAVE, _REMAINDER, _HELPERS), times, strict=True))


def _build(subject: Subject) -> Sheet:
    ledger = subject.ledger
    table = summed(by_call(ledger[ledger.call_ns > 0]), *(key.name for key in KEYS))
    table = table[has_a_gap(table)]
    columns: Columns = {
        **{key: table.columns[key.name] for key in KEYS},
        f.FLOPS: table.flops,
        f.DURATION: table.call_ns / 1000,
        f.PEAK_PCT: peak_pct(table),
        **{part: time / 1000 for part, time in parts(table).items()},
    }
    return Sheet(columns)[np.argsort(table.ideal_ns - table.call_ns, kind="stable")]


GAP_VIEW = View(
    "gap",
    "Shape with a peak: the parts of its time",
    _build,
    [f.SHAPE, f.PRECISION, f.DURATION, _AT_PEAK, _CLOCK, _MEMORY, _PADDING, _WAVE, _HELPERS, _REMAINDER],
    "Distance from peak, by shape",
)
