"""The join: one row for each thing that ran, with its FLOPs, its unit and its peak. Every view groups this table."""

from operator import attrgetter
from typing import Any

import numpy as np

from torchflops.analysis.formulas import work_of
from torchflops.analysis.formulas.work import Work
from torchflops.analysis.hardware import Hardware, device_of
from torchflops.analysis.join import amounts, counters
from torchflops.analysis.join.attribution import Attribution
from torchflops.analysis.join.context import Context
from torchflops.analysis.join.sharing import carriers, leaders
from torchflops.analysis.join.spans import Spans
from torchflops.analysis.join.verdicts import judge, kernel_of
from torchflops.analysis.steps import step_numbers
from torchflops.columns import NONE, Array, Coded, Groups, Table, apply
from torchflops.trace import DEVICE_CATEGORIES, Trace

_CALL = ("category", "name", "input_dims", "input_types", "input_values", "input_strides", "attributes")
_OBSERVED = ("start_ns", "duration_ns", "stream", "correlation", "grid", "bytes")


def join(trace: Trace, attribution: Attribution, hardware: Hardware | None) -> Table:
    """The descriptions and the amounts that `ledger` lists, and where each row is in the trace."""
    context = Context(trace.events)
    table = _judged(trace, _described(trace, attribution.rows, hardware))
    table = _placed(trace.events, table, context)
    for add in (amounts.with_work, amounts.with_padding, amounts.with_times):
        table = add(table)
    repeated = context.recomputed(np.where(table.has_flops, table.operator, NONE))
    return table.assign(
        recomputed_flops=np.where(repeated, table.flops, table.recomputed_flops),
        profiler_flops=amounts.profiler_flops(trace.events, table),
    )


def _described(trace: Trace, rows: Table, hardware: Hardware | None) -> Table:
    """What ran, on which device, and for which call."""
    events = trace.events
    kind = events.category[rows.event].map(lambda each: each if each in DEVICE_CATEGORIES else "cpu").distinct()
    index, work = events.device[rows.event], _work(events, rows.operator)
    return rows.assign(
        **events.select(*_OBSERVED)[rows.event].columns,
        **_fields(work, "shape", "dtype", "gemm", "layout"),
        kind=kind,
        kernel=events.name[rows.event],
        op=events.name.take(rows.operator, None),
        work=work,
        device_index=index,
        device=apply(
            lambda number, gpu: device_of(number, gpu, trace.metadata, hardware), index, ~kind.isin("cpu")
        ).distinct(),
        rank=Coded.full(len(rows), trace.metadata.rank or 0),
    )


def _judged(trace: Trace, table: Table) -> Table:
    """Which rows did their call's arithmetic, and where."""
    calls, reading = Groups.of(table.call), apply(kernel_of, table.kind, table.kernel)
    declared = table.work.test(lambda work: work.basis == "declared")
    carrying = carriers(calls, reading, table.kind.isin("memcpy", "memset"), declared)
    # Shapes do not change a verdict, so thousands of them need not each be judged.
    essentials = table.work.map(Work.without_sizes).distinct()
    verdict = apply(judge, table.kind, reading, table.op, essentials, table.reason, carrying, table.device)
    counted = counters.readings(trace, table.event)
    verdict = apply(counters.counted_verdict, verdict, counted, table.operator != NONE)
    table = table.assign(**_fields(verdict, "category", "unit", "precision", "basis", "reason"))
    position, leader = np.arange(len(table)), leaders(calls, carrying)
    speaker = np.where(carrying, position, leader)  # a helper is listed with the precision that its call ran in
    return table.assign(
        reading=reading,
        counted=counted,
        carrying=carrying,
        has_flops=verdict.test(lambda each: each.has_flops),
        call_unit=table.unit[speaker],
        call_precision=table.precision[speaker],
        calls=leader == position,
        launches=np.ones(len(table), np.int64),
    )


def _placed(events: Table, table: Table, context: Context) -> Table:
    """A replayed kernel has the step and labels of its replay, and the module and phase of its capture."""
    origin = np.where(table.origin == NONE, table.launch, table.origin)
    unfused = context.owner(Spans(events, events.name.isin("aten::_scaled_dot_product_attention_math")), table.origin)
    dtype = apply(
        lambda work, inside: (work.dtype or "unknown") if inside else None, _work(events, unfused), unfused != NONE
    )
    return table.assign(
        step=step_numbers(events, np.where(table.unlinked, table.event, table.launch)),
        labels=context.labels(table.launch),
        module=context.module(origin),
        phase=context.phase(origin),
        math_attention=dtype.distinct(),
    )


def _work(events: Table, operators: Array) -> Coded[Work]:
    calls = (events.columns[name].take(operators, None) for name in _CALL)
    return apply(lambda category, *call: work_of(category, *call) if category else Work(), *calls)


def _fields(records: Coded[Any], *names: str) -> dict[str, Coded[Any]]:
    return {name: records.map(attrgetter(name)).distinct() for name in names}
