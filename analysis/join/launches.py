"""The join: one row for each thing that ran, with its FLOPs, its unit and its peak. Every view groups this table."""

from typing import Any

import numpy as np

from torchflops.analysis.formulas import work_of
from torchflops.analysis.formulas.work import Work
from torchflops.analysis.hardware import Hardware, device_of
from torchflops.analysis.join import counters
from torchflops.analysis.join.attribution import Attribution
from torchflops.analysis.join.context import Context
from torchflops.analysis.join.sharing import Shares, carriers, gradient_parts
from torchflops.analysis.join.spans import Spans
from torchflops.analysis.join.tiles import tiling
from torchflops.analysis.join.timeline import busy_shares
from torchflops.analysis.join.verdicts import judge, kernel_of
from torchflops.analysis.steps import step_numbers
from torchflops.columns import NONE, Array, Coded, Groups, Table, apply, indices, take
from torchflops.trace import DEVICE_CATEGORIES, Trace

_CALL = ("category", "name", "input_dims", "input_types", "input_values", "input_strides", "attributes")
_PRIORITY = {"copies": 0, "collectives": 1}


def join(trace: Trace, attribution: Attribution, hardware: Hardware | None) -> Table:
    events, rows = trace.events, attribution.rows
    ran = events.select("category", "name", "start_ns", "duration_ns", "device", "stream", "correlation", "grid")[
        rows.event
    ]
    kind = ran.category.map(lambda each: each if each in DEVICE_CATEGORIES else "cpu").distinct()
    on_gpu = ~kind.isin("cpu")
    device = apply(lambda index, gpu: device_of(index, gpu, trace.metadata, hardware), ran.device, on_gpu).distinct()
    op = events.name.take(rows.operator, None)
    work = apply(_work, *(events.columns[name].take(rows.operator, None) for name in _CALL))
    kernel = apply(kernel_of, kind, ran.name)

    calls = Groups.of(rows.call)
    carrying = carriers(calls, kernel, ~kind.isin("kernel", "cpu"), work.test(lambda each: each.basis == "declared"))
    # Shapes do not change a verdict, so thousands of them need not each be judged.
    essentials = work.map(Work.without_sizes)
    verdict = apply(judge, kind, kernel, op, essentials.distinct(), rows.reason, carrying, device)
    counted = _readings(trace, rows.event)
    verdict = apply(counters.counted_verdict, verdict, counted, rows.operator != NONE)

    context = Context(events)
    table = Table(
        kind=kind,
        kernel=ran.name,
        op=op,
        device=device,
        **{name: _field(work, name) for name in ("shape", "dtype", "gemm", "layout")},
        **{name: _field(verdict, name) for name in ("category", "unit", "precision", "basis", "reason")},
        labels=context.labels(rows.launch),
        module=context.module(np.where(rows.origin == NONE, rows.launch, rows.origin)),
        phase=context.phase(np.where(rows.origin == NONE, rows.launch, rows.origin)),
        math_attention=_math_attention(events, context, rows.origin),
        step=step_numbers(events, rows.launch),
        rank=Coded.full(len(rows), trace.metadata.rank or 0),
        event=rows.event,
        launch=rows.launch,
        device_index=ran.device,
        **ran.select("start_ns", "duration_ns", "stream", "correlation", "grid").columns,
        counted=counted,
    )
    has_flops = verdict.test(lambda each: each.has_flops)
    table = table.assign(**_amounts(table, work, calls, kernel, carrying, has_flops, take(events.bytes, rows.event)))
    repeated = context.recomputed(np.where(has_flops, rows.operator, NONE))
    leader = _leaders(calls, carrying)
    priority = table.category.map(lambda each: _PRIORITY.get(each, 2)).array(np.int8)
    table = table.assign(
        recomputed_flops=np.where(repeated, table.flops, table.recomputed_flops),
        profiler_flops=_profiler_flops(events, rows, carrying),
        calls=leader == np.arange(len(rows)),
        # A helper is listed with the precision that its operator ran in.
        call_unit=table.unit[np.where(carrying, np.arange(len(rows)), leader)],
        call_precision=table.precision[np.where(carrying, np.arange(len(rows)), leader)],
        busy_ns=busy_shares(ran.start_ns, ran.duration_ns, np.where(on_gpu, ran.device, -2), priority),
        launches=np.ones(len(rows), np.int64),
    )
    return _rated(table, has_flops, calls.max(has_flops)[calls.ids])


def _work(category: str | None, *call: Any) -> Work:
    return work_of(category, *call) if category else Work()


def _field(records: Coded[Any], name: str) -> Coded[Any]:
    return records.map(lambda record: getattr(record, name)).distinct()


def _readings(trace: Trace, rows: Array) -> Coded[counters.Reading | None]:
    if trace.metadata.source != "ncu":
        return Coded.full(len(rows), None)
    return apply(counters.reading, *trace.events.select("attributes", "grid", "block")[rows].columns.values())


def _amounts(
    table: Table, work: Coded[Work], calls: Groups, kernel: Coded[Any], carrying: Array, has_flops: Array, copied: Array
) -> dict[str, Array]:
    """Each row's share of its call's FLOPs and bytes. FLOPs are Python integers, which never wrap."""
    groups, halved = calls, np.zeros(len(table), bool)
    if (two_gradients := work.test(lambda each: each.two_gradients)).any():
        part = np.where(two_gradients, gradient_parts(calls, kernel, carrying), 0)
        groups, halved = Groups.of(calls.ids, part), part > 0
    shares = Shares(groups, carrying, table.duration_ns)

    def shared(name: str, where: Array) -> Array:
        totals = work.map(lambda each: getattr(each, name) or 0).array()
        totals[halved] //= 2
        return np.where(where, shares.of(totals), 0)

    amounts = {name: shared(name, has_flops) for name in ("flops", "epilogue_flops", "recomputed_flops")}
    amounts["bytes"] = np.where(
        table.kind.isin("memcpy", "memset"), copied.clip(0), shared("bytes", carrying).astype(float)
    )
    amounts["counted_flops"] = table.counted.map(lambda each: each.largest if each else 0).array()
    amounts["flops"] = np.where(table.basis.isin("counted"), amounts["counted_flops"], amounts["flops"])
    dram = table.counted.map(lambda each: (each and each.dram_bytes) or 0).array(float)
    amounts["bytes"] = np.where(dram > 0, dram, amounts["bytes"])
    amounts["alone"] = carrying & (groups.sum(carrying) == 1)[groups.ids]
    return amounts


def _leaders(groups: Groups, carrying: Array) -> Array:
    """For each row, the first carrying row of its group, or else the group's first row."""
    position = np.arange(len(carrying))
    leaders: Array = groups.min(np.where(carrying, position, position + len(carrying)))[groups.ids] % max(
        len(carrying), 1
    )
    return leaders


def _profiler_flops(events: Table, rows: Table, carrying: Array) -> Array:
    """torch's estimates as it sums them, nested repeats included, each on one row of its operator."""
    estimated = indices(events.profiler_flops > 0)
    if not len(estimated):
        return np.zeros(len(rows), object)
    outermost = Spans(events, estimated).outermost()
    totals = np.zeros(len(events), np.int64)
    np.add.at(totals, outermost.around(estimated), events.profiler_flops[estimated])
    owner = outermost.around(rows.origin)
    leads = _leaders(Groups.of(owner, rows.replay), carrying) == np.arange(len(rows))
    return np.where(leads, take(totals, owner, 0), 0).astype(object)


def _math_attention(events: Table, context: Context, origins: Array) -> Coded[str | None]:
    """The inputs' type, for launches that belong to SDPA's unfused back end."""
    owner = context.owner(Spans(events, events.name.isin("aten::_scaled_dot_product_attention_math")), origins)
    work = apply(_work, *(events.columns[name].take(owner, None) for name in _CALL))
    return apply(lambda each, inside: (each.dtype or "unknown") if inside else None, work, owner != NONE).distinct()


def _rated(table: Table, has_flops: Array, call_has_flops: Array) -> Table:
    """Adds what depends on the device, and the parts of `duration_ns` that each rate is taken over."""
    peak = apply(
        lambda device, *ran_as: (device.hardware and device.hardware.peak(*ran_as)) or None,
        table.device,
        table.unit,
        table.precision,
        table.kernel,
    ).distinct()
    tiles = apply(
        lambda gemm, kernel, grid, device: (
            gemm and device.is_gpu and tiling(kernel, gemm, grid, device.gpu and device.gpu.sm_count)
        ),
        table.gemm.take(np.where(table.alone & has_flops, np.arange(len(table)), NONE), None),
        table.kernel,
        table.grid,
        table.device,
    )
    executed = table.counted_flops.copy()
    tiled = indices(tiles.test(bool) & table.counted.isin(None))
    executed[tiled] = (
        table.flops[tiled]
        // table.gemm[tiled].map(lambda each: each.flops).array()
        * tiles[tiled].map(lambda each: each and each.padded.flops).array()
    )
    rated = has_flops & ~peak.isin(None)
    duration = table.duration_ns
    return table.assign(
        peak=peak,
        executed_flops=executed,
        math_ns=duration * has_flops,
        call_ns=duration * call_has_flops,
        rated_ns=duration * rated,
        ideal_ns=table.flops.astype(float) * peak.map(lambda each: 1e-3 / each if each else 0).array(float),
        unknown_ns=duration * table.basis.isin("unknown"),
        bytes_ns=duration * (table.bytes > 0),
        unestimated=has_flops & (executed == 0),
        wave_fill=tiles.map(lambda each: each.wave_fill if each else 1.0).array(float),
    )
