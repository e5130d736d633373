"""Mends events whose times would mislead the join. The trace itself stays as it was observed."""

import numpy as np

from torchflops.analysis.formulas.registry import Formulas
from torchflops.columns import NONE, Array, indices, take
from torchflops.trace.events import DEVICE_CATEGORIES, Events
from torchflops.trace.spans import Spans


def without_tangents(events: Events, formulas: Formulas) -> Events:
    """With dual numbers, an operator's span goes on over its tangents' products. It is cut where those begin."""
    is_op = events.category.isin("op")
    if not len(primals := indices(is_op & events.name.isin("aten::_fw_primal"))):
        return events
    operators = Spans(events, is_op & events.name.test(formulas.get)).around(primals)
    operators, primals = operators[operators != NONE], primals[operators != NONE]
    durations = events.duration_ns.copy()
    np.minimum.at(durations, operators, events.start_ns[primals] - events.start_ns[operators] - 1)
    return events.assign(duration_ns=durations)


def untimed_kernels(events: Events) -> Array:
    """CUPTI gives 0 for both times of a kernel that it could not time, which is long before the host's first event."""
    on_device = events.category.isin(*DEVICE_CATEGORIES)
    if not len(instant := indices(on_device & (events.duration_ns == 0))):
        return instant
    on_host = events.start_ns[events.category.isin("op", "runtime")]
    return instant[events.start_ns[instant] < on_host.min()] if len(on_host) else instant[:0]


def with_launch_times(events: Events, untimed: Array) -> Events:
    """Places each untimed kernel at its launch, or else at the first launch of all."""
    if not len(untimed):
        return events
    starts, launches = events.start_ns.copy(), events.host_calls(untimed)
    starts[untimed] = take(events.start_ns, launches, starts[events.category.isin("op", "runtime")].min())
    return events.assign(start_ns=starts)
