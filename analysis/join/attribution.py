"""Links everything that ran to the operator that asked for it."""

import re
from dataclasses import dataclass

import numpy as np

from torchflops.analysis.formulas import reasons
from torchflops.analysis.formulas.registry import Formulas
from torchflops.analysis.join.graphs import (
    GRAPH_LAUNCH,
    KERNEL_LAUNCH,
    captured_launches,
    describe_captures,
    match_replays,
)
from torchflops.analysis.join.operators import host_work, owning_operators
from torchflops.analysis.join.tables import Links
from torchflops.columns import NONE, Array, Coded, Groups, indices, lookup, mask_of, take
from torchflops.markers import WHOLE_GRAPH
from torchflops.trace import Trace
from torchflops.trace.events import DEVICE_CATEGORIES, Events
from torchflops.trace.spans import Spans

_STARTS_GPU_WORK = re.compile(r"Launch|Memcpy|Memset")


@dataclass(frozen=True)
class Attribution:
    rows: Links
    lost_launches: Array
    """Launches whose kernels are not in the trace, and operators whose launches are not."""
    only_captures: bool
    """The trace is mostly of graphs being captured, and replays none."""


def attribute(trace: Trace, formulas: Formulas, untimed: Array) -> Attribution:
    events = trace.events
    on_device = indices(events.category.isin(*DEVICE_CATEGORIES))
    calls = indices(events.category.isin("runtime"))
    launch = events.host_calls(on_device)
    runtime = calls[events.name[calls].test(_STARTS_GPU_WORK.search) | mask_of(launch, len(events))[calls]]
    first_call = events.correlation[calls].min() if len(calls) else np.inf
    unlinked = (launch == NONE) & (events.correlation[on_device] > first_call)
    owners, is_op = owning_operators(trace, formulas), events.category.isin("op")

    silent = _silent_launches(events)
    captured = captured_launches(events, silent)
    never_ran = np.concatenate([silent[:0], *captured.values()])
    innermost = Spans.over(events, is_op, np.append(launch, never_ran))
    captures = describe_captures(events, captured, owners, innermost, formulas)

    is_replay = events.name.take(launch, "").test(GRAPH_LAUNCH.match)
    whole_graph = events.name[on_device].isin(WHOLE_GRAPH)
    replayed = indices(is_replay & events.category[on_device].isin("kernel") & ~whole_graph)
    origin = np.where(is_replay, NONE, launch)
    origin[replayed], unmatched = match_replays(events, on_device[replayed], launch[replayed], captures)

    owner = owners.around(origin)
    declared = _regions_around(events, owners, launch)
    owner = np.where(declared == NONE, owner, declared)
    host = host_work(trace, owners, np.concatenate([runtime, declared]), bool(unlinked.any()))
    lost = np.concatenate([silent[lookup(never_ran, silent) == NONE], host.launches_lost])
    operator = np.where(owner == NONE, innermost.around(origin), owner)

    incomplete = take(mask_of(owners.around(lost), len(events)), owner, False)
    reason: Coded[str | None] = Coded(
        np.select(
            [whole_graph, unlinked, launch == NONE, incomplete, (operator == NONE) & (not is_op.any())],
            [1, 2, 3, 4, 5],
            0,
        ),
        [
            None,
            reasons.GRAPH_AS_A_WHOLE,
            reasons.LAUNCH_UNRECORDED,
            reasons.LAUNCHED_EARLIER,
            reasons.KERNELS_LOST,
            reasons.NO_OPERATORS,
        ],
    )
    still_unmatched = declared[replayed] == NONE
    reason = reason.replace(replayed[still_unmatched], unmatched[still_unmatched])
    unmeasured = indices(mask_of(untimed, len(events))[on_device])
    reason = reason.replace(unmeasured, Coded.full(len(unmeasured), reasons.UNTIMED))
    gpu = Links(event=on_device, host_call=launch, origin=origin, operator=operator, obstacle=reason, unlinked=unlinked)
    gpu = gpu.assign(replay=np.where(is_replay & (declared == NONE), launch, NONE))

    cpu = _on_host(host.rows, host.rows)
    cpu = cpu.assign(obstacle=Coded(host.maybe_on_gpu, [None, reasons.NO_KERNEL_CAPTURE]))
    rows = Links.concat([gpu, cpu] if len(on_device) else [gpu, cpu, _gloo_collectives(events)])
    rows = rows[np.lexsort((events.correlation[rows.event], events.start_ns[rows.event]))]
    call = Groups.of(np.where(rows.operator == NONE, rows.event, rows.operator), rows.replay).ids
    return Attribution(rows.assign(call=call), lost, len(never_ran) > len(on_device) and not is_replay.any())


def _on_host(rows: Array, callers: Array) -> Links:
    return Links(
        event=rows,
        host_call=callers,
        origin=callers,
        operator=rows,
        obstacle=Coded.full(len(rows), None),
        replay=np.full(len(rows), NONE),
        unlinked=np.zeros(len(rows), bool),
    )


def _gloo_collectives(events: Events) -> Links:
    """They run on gloo's own threads, each for the call of c10d before it."""
    rows = indices(events.category.isin("label", "op") & events.name.test(lambda name: name.startswith("gloo:")))
    calls = indices(events.name.test(lambda name: name.startswith("c10d::")))
    calls = calls[np.argsort(events.start_ns[calls])]
    callers = take(calls, np.searchsorted(events.start_ns[calls], events.start_ns[rows], "right") - 1)
    return _on_host(rows, np.where(callers == NONE, rows, callers))


def _regions_around(events: Events, owners: Spans, launches: Array) -> Array:
    """A region also declares the graphs that it replays, and the backward pass that its thread waits for."""
    regions = owners.rows[events.category[owners.rows].isin("region")]
    if not len(regions):
        return np.full(len(launches), NONE)
    in_backward = Spans(events, events.forward_thread > 0).around(launches) != NONE
    waiting = Spans(events, regions, any_thread=True).around(np.where(in_backward, launches, NONE))
    return np.where(waiting == NONE, Spans(events, regions).around(launches), waiting)


def _silent_launches(events: Events) -> Array:
    """Kernel launches without a kernel: captured into a graph, or lost."""
    is_launch = events.name.test(lambda name: KERNEL_LAUNCH.match(name) or GRAPH_LAUNCH.match(name))
    launches = indices(events.category.isin("runtime") & is_launch)
    ran = events.correlation[events.category.isin(*DEVICE_CATEGORIES)]
    silent: Array = launches[lookup(ran, events.correlation[launches]) == NONE]
    return silent
