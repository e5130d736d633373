"""Brings CUDA graph captures from other traces into the one that replays them."""

import re
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from torchflops.columns import Array, indices
from torchflops.trace import Trace
from torchflops.trace.events import Events

SIZE_LABEL = re.compile(r"capture_(\d{1,9})_")
"""How vLLM and SGLang name the number of tokens that a graph is for."""


def capture_periods(events: Events) -> tuple[Array, Array]:
    """The event that begins each capture, in order, and the time at which it ends."""

    def calls(part_of_name: str) -> Array:
        rows = indices(events.category.isin("runtime") & events.name.test(lambda name: part_of_name in name))
        in_order: Array = rows[np.argsort(events.start_ns[rows])]
        return in_order

    begins, ends = calls("StreamBeginCapture"), np.append(events.start_ns[calls("StreamEndCapture")], 2**63 - 1)
    return begins, ends[np.searchsorted(ends, events.start_ns[begins])]


def only_captures(events: Events) -> Events:
    """What a replay needs of a trace: none of it ran."""
    begins, ends = capture_periods(events)
    latest = np.searchsorted(events.start_ns[begins], events.start_ns, "right")
    during = events.start_ns <= np.append(-(2**63), ends)[latest]
    names = events.category.isin("capture") | (events.category.isin("label") & events.name.test(SIZE_LABEL.match))
    return events[(during & events.category.isin("op", "runtime", "module", "line", "region", "data")) | names]


def with_captures(trace: Trace, captures: Sequence[Trace]) -> Trace:
    """Those of the trace's own rank, or else of the lowest. They are placed before it, whatever their clock said."""
    ranks = {each.metadata.rank or 0 for each in captures}
    rank = own if (own := trace.metadata.rank or 0) in ranks else min(ranks, default=0)
    parts = [trace.events]
    for capture in reversed([each.events for each in captures if (each.metadata.rank or 0) == rank]):
        room = parts[-1].start_ns.min(initial=2**62) - (capture.start_ns + capture.duration_ns).max() - 1
        highest = max(int(each.correlation.max(initial=0)) for each in (parts[0], parts[-1]))
        parts.append(capture.renumbered(highest + 1).assign(start_ns=capture.start_ns + room))
    if len(parts) == 1:
        return trace
    events, counted = Events.concat(parts), trace.metadata.events
    return Trace(events, replace(trace.metadata, events=counted and counted + len(events) - len(trace.events)))
