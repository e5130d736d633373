"""The launch table itself, which every other view groups."""

import numpy as np

from torchflops.analysis.join.tables import Launches
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.grouping import innermost, measures, or_none
from torchflops.analysis.reports.views.sheet import Columns, Sheet, View
from torchflops.columns import NONE, Array, Table

_LAUNCH = Field("launch", f.ORDINAL, "launch", "The row's place in its process, in order of time")
_KIND = Field("kind", f.TEXT, "kind", "kernel, memcpy, memset or cpu")
_DEVICE = Field("device", f.INTEGER, "device", "The GPU's number in its process")
_STREAM = Field("stream", f.INTEGER, "stream", "The stream that it ran on")
_CORRELATION = Field("correlation", f.INTEGER, "correlation", "The profiler's number for the launch")
_START = Field("start_us", f.TIME, "start", "Time since the process's first launch")
_REASON = Field("reason", f.TEXT, "reason", "Why its FLOPs are unknown")


def _of_process(launches: Launches) -> Sheet:
    def present(values: Array) -> Array:
        return or_none(values, values != NONE)

    def copied(*fields: Field) -> Columns:
        return {field: launches.columns[field.name] for field in fields}

    return Sheet(
        {
            _LAUNCH: np.arange(len(launches)),
            **copied(_KIND, f.RANK),
            _DEVICE: present(launches.device_index),
            _STREAM: present(launches.stream),
            _CORRELATION: present(launches.correlation),
            _START: (launches.start_ns - launches.start_ns[:1]) / 1000,
            **copied(f.KERNEL, f.OP, f.SHAPE, f.DTYPE, f.CATEGORY, f.UNIT, f.PRECISION),
            **measures(launches),
            **copied(_REASON, f.STEP, f.PHASE, f.MODULE),
            f.CLASS: launches.module_class,
            f.LINE: launches.source.map(lambda source: source and source.line),
            f.LABEL: innermost(launches.labels),
        }
    )


def _build(subject: Subject) -> Sheet:
    first, *others = map(_of_process, subject.launches())
    table = Table.concat([each.table for each in (first, *others)]) if others else first.table
    return Sheet(dict(zip(first.columns, table.columns.values(), strict=True)))


LAUNCH_VIEW = View(
    "launch",
    "Kernel, copy or CPU operator that ran",
    _build,
    [_LAUNCH, f.KERNEL, f.OP, f.SHAPE, f.UNIT, f.PRECISION, f.FLOPS, f.DURATION, f.TFLOPS, f.PEAK_PCT],
    None,
)
