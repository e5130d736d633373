"""Throughput by unit and precision."""

import numpy as np

from torchflops.analysis.devices.hardware import Device
from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.metrics.ledger import summed
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.grouping import grouped
from torchflops.analysis.reports.views.sheet import Columns, Sheet, Split, View
from torchflops.columns import apply
from torchflops.names import Precision, Unit

SPEEDUP = Field("speedup", f.RATIO, "speed-up", "The rate over that of fp32 without tensor cores, on the same shapes")

_Way = tuple[Device, Unit, Precision]


def _build(subject: Subject) -> Sheet:
    """The fastest first. Two rows share a precision only where their peaks differ."""
    speedups = _speedups(subject.ledger)

    def extra(table: Ledger) -> Columns:
        found = apply(lambda *way: speedups.get(way, np.nan), table.device, table.unit, table.precision)
        return {
            SPEEDUP: found.array(float),
            f.PEAK_TFLOPS: table.peak.map(lambda each: each or np.nan).array(float),
        }

    sheet = grouped(subject.ledger, f.UNIT, f.PRECISION, f.DEVICE, also_by=("peak",), extra=extra)
    rates, devices = (sheet.table.columns[field.name] for field in (f.TFLOPS, f.DEVICE))
    return sheet[np.lexsort((np.nan_to_num(-rates, nan=np.inf), devices.distinct().codes))]


def _speedups(ledger: Ledger) -> dict[_Way, float]:
    """Against fp32 on the CUDA cores or the CPU, where both spent most of their FLOPs on the same shapes."""
    real = ledger[(ledger.math_ns > 0) & ~ledger.dtype.test(lambda dtype: dtype and dtype.startswith("complex"))]
    shapes: dict[_Way, dict[str, tuple[int, int]]] = {}
    keys = ("device", "unit", "precision", "shape")
    for row in summed(real, *keys).select(*keys, "flops", "math_ns").records():
        way = row["device"], row["unit"], row["precision"]
        shapes.setdefault(way, {})[row["shape"]] = row["flops"], row["math_ns"]
    speedups = {}
    for way, own in shapes.items():
        base = shapes.get((way[0], "cuda_core" if way[0].is_gpu else "cpu", "fp32"), {})
        common = [shape for shape in own if shape and shape in base and base[shape][0]]
        if common and all(
            2 * sum(side[each][0] for each in common) > sum(flops for flops, _ in side.values()) for side in (own, base)
        ):
            at_base_rate = sum(own[each][0] * base[each][1] / base[each][0] for each in common)
            speedups[way] = at_base_rate / sum(own[each][1] for each in common)
    return speedups if len(speedups) > len({device for device, *_ in speedups}) else {}


PRECISION_VIEW = View(
    "precision",
    "Unit, precision and device",
    _build,
    [f.UNIT, f.PRECISION, f.TFLOPS, f.PEAK_TFLOPS, f.PEAK_PCT, SPEEDUP, f.FLOPS, f.DURATION, f.TIME_PCT],
    "Precisions",
    split=Split([f.UNIT, f.PRECISION]),
)
