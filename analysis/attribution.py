"""Links everything that ran to the operator that asked for it."""

import re
from dataclasses import dataclass

import numpy as np

from torchflops.analysis import reasons
from torchflops.analysis.graphs import GRAPH_LAUNCH, KERNEL_LAUNCH, captured_launches, describe_captures, match_replays
from torchflops.analysis.operators import counted_operators, host_work
from torchflops.analysis.spans import Spans
from torchflops.columns import NONE, Array, Coded, Groups, Table, indices, lookup, mask_of, take
from torchflops.trace import DEVICE_CATEGORIES, Trace

_STARTS_GPU_WORK = re.compile(r"Launch|Memcpy|Memset")


@dataclass(frozen=True)
class Attribution:
    rows: Table
    """One row for each thing that ran, in order of time. `call` numbers the operator calls, and `reason` says
    what stands in the way of a count. The rest are rows of the trace:

    event     the kernel, the copy, or the operator that the host computed
    launch    the host event that started it
    origin    the same, except in a graph replay, where it is the launch seen at capture
    operator  the counted operator around the origin, or else the innermost
    """
    lost_launches: Array
    """Kernel launches whose kernel is not in the trace."""


def attribute(trace: Trace) -> Attribution:
    events = trace.events
    on_device = indices(events.category.isin(*DEVICE_CATEGORIES))
    runtime = indices(events.category.isin("runtime") & events.name.test(_STARTS_GPU_WORK.search))
    # By `correlation` alone: `External id` means different things in different torch versions.
    launch = take(runtime, lookup(events.correlation[runtime], events.correlation[on_device]))
    counted, innermost = counted_operators(events), Spans(events, events.category.isin("op"))

    silent = _silent_launches(events)
    captured = captured_launches(events, silent)
    captures, lost = describe_captures(events, captured, counted, innermost), _lost(silent, captured)

    is_replay = events.name.take(launch, "").test(GRAPH_LAUNCH.match)
    replayed = indices(is_replay & events.category[on_device].isin("kernel"))
    origin = np.where(is_replay, NONE, launch)
    origin[replayed], unmatched = match_replays(events, on_device[replayed], launch[replayed], captures)

    owner = counted.around(origin)
    # A region around a replay declares the replay's work, whatever is known of the graph.
    declared = np.where(is_replay, counted.around(np.where(is_replay, launch, NONE)), NONE)
    owner = np.where(declared == NONE, owner, declared)
    operator = np.where(owner == NONE, innermost.around(origin), owner)

    reason: Coded[str | None] = Coded(
        np.select([launch == NONE, take(mask_of(counted.around(lost), len(events)), owner, False)], [1, 2], 0),
        [None if len(innermost.rows) else reasons.NO_OPERATORS, reasons.LAUNCHED_EARLIER, reasons.KERNELS_LOST],
    )
    still_unmatched = declared[replayed] == NONE
    reason = reason.replace(replayed[still_unmatched], unmatched[still_unmatched])
    gpu = Table(event=on_device, launch=launch, origin=origin, operator=operator, reason=reason)
    gpu = gpu.assign(replay=np.where(is_replay & (declared == NONE), launch, NONE))

    host = host_work(trace, counted, runtime)
    cpu = Table(
        **dict.fromkeys(("event", "launch", "origin", "operator"), host.rows),
        reason=Coded(host.maybe_on_gpu.astype(np.int32), [None, reasons.NO_KERNEL_CAPTURE]),
        replay=np.full(len(host.rows), NONE),
    )
    rows = Table.concat([gpu, cpu])
    rows = rows[np.lexsort((events.correlation[rows.event], events.start_ns[rows.event]))]
    call = Groups.of(np.where(rows.operator == NONE, rows.event, rows.operator), rows.replay).ids
    return Attribution(rows.assign(call=call), lost)


def lost_launches(events: Table) -> Array:
    silent = _silent_launches(events)
    return _lost(silent, captured_launches(events, silent))


def _silent_launches(events: Table) -> Array:
    """Kernel launches without a kernel: captured into a graph, or lost."""
    launches = indices(events.category.isin("runtime") & events.name.test(KERNEL_LAUNCH.match))
    ran = events.correlation[events.category.isin(*DEVICE_CATEGORIES)]
    silent: Array = launches[lookup(ran, events.correlation[launches]) == NONE]
    return silent


def _lost(silent: Array, captured: dict[int, Array]) -> Array:
    return np.setdiff1d(silent, np.concatenate([silent[:0], *captured.values()]))
