"""The join: one row for each thing that ran, with its FLOPs, its unit and its peak. The ledger is its sum."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from torchflops.analysis.devices.hardware import Hardware, device_of
from torchflops.analysis.formulas import reasons
from torchflops.analysis.formulas.registry import Formulas
from torchflops.analysis.formulas.work import Work
from torchflops.analysis.join import amounts
from torchflops.analysis.join.attribution import Attribution, attribute
from torchflops.analysis.join.bench import measured_only
from torchflops.analysis.join.bytes import with_inferred_bytes
from torchflops.analysis.join.chains import fusable_ns
from torchflops.analysis.join.collectives import collectives
from torchflops.analysis.join.context import Context
from torchflops.analysis.join.corrections import corrected, untimed_kernels
from torchflops.analysis.join.counters import readings
from torchflops.analysis.join.engines import batches
from torchflops.analysis.join.gap import with_gap
from torchflops.analysis.join.lines import sources
from torchflops.analysis.join.model_work import model_flops
from torchflops.analysis.join.recomputation import recomputed
from torchflops.analysis.join.samples import nearest_samples
from torchflops.analysis.join.sharing import carriers, leaders
from torchflops.analysis.join.steps import StepSpans, step_numbers, step_spans
from torchflops.analysis.join.tables import Launches, Links
from torchflops.analysis.join.verdicts import judge, traits_of, with_counters
from torchflops.analysis.join.waits import Waits, host_waits
from torchflops.analysis.join.works import works
from torchflops.columns import NONE, Array, Coded, Groups, apply, indices
from torchflops.markers import BLAS
from torchflops.trace import Trace
from torchflops.trace.events import DEVICE_CATEGORIES, Events
from torchflops.trace.spans import Spans

_COPIED = ("start_ns", "duration_ns", "stream", "correlation", "grid", "bytes")
_BEYOND_ANY_CPU = 50_000  # FLOP a nanosecond
_WorkAt = Callable[[Array], Coded[Work]]
"""Of an operator for each launch."""


@dataclass(frozen=True)
class Joined:
    launches: Launches
    attribution: Attribution
    steps: StepSpans
    waits: Waits


def join(trace: Trace, formulas: Formulas, hardware: Hardware | None) -> Joined:
    untimed = untimed_kernels(trace.events)
    trace = corrected(trace, formulas, untimed)
    events, attribution = trace.events, attribute(trace, formulas, untimed)
    rows = attribution.rows.assign(batch=batches(events, attribution.rows.host_call))
    context, work_at = Context(events), partial(works, trace, formulas, launches=rows)
    table = _judged(trace, _described(trace, rows, work_at, hardware))
    steps = step_spans(events, table.host_call[table.has_flops])
    places = context.place(table.origin, table.host_call)
    table = _placed(events, table, context, places, steps, work_at)
    table = with_inferred_bytes(events, amounts.with_work(table))
    table = amounts.with_times(amounts.with_padding(table))
    table = table.assign(
        recomputed_flops=np.where(recomputed(events, context, table, places), table.flops, table.recomputed_flops)
    )
    table = table.assign(
        model_flops=model_flops(events, context, table, places),
        collective=collectives(trace, table),
        fusable_ns=fusable_ns(table),
        profiler_flops=amounts.profiler_flops(events, table),
        sample=nearest_samples(events, table.device_index, table.start_ns, table.duration_ns),
    )
    return Joined(measured_only(trace, with_gap(table)), attribution, steps, host_waits(events, context, table, steps))


def _described(trace: Trace, rows: Links, work_at: _WorkAt, hardware: Hardware | None) -> Launches:
    """What ran, on which device, and for which call."""
    events = trace.events
    kind = events.category[rows.event].map(lambda each: each if each in DEVICE_CATEGORIES else "cpu").distinct()
    index, work = events.device[rows.event], work_at(rows.operator)
    return Launches(
        **rows.columns,
        **events.select(*_COPIED)[rows.event].columns,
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


def _judged(trace: Trace, table: Launches) -> Launches:
    """Which rows did their call's arithmetic, and where."""
    calls, traits = Groups.of(table.call), apply(traits_of, table.kind, table.kernel)
    declared = table.work.test(lambda work: work.basis == "declared")
    carrying = carriers(calls, traits, table.kind.isin("memcpy", "memset"), declared)
    # Shapes do not change a verdict, so thousands of them need not each be judged.
    essentials = table.work.map(Work.without_sizes).distinct()
    verdict = apply(judge, table.kind, traits, table.op, essentials, _obstacles(table), carrying, table.device)
    counters = readings(trace, table.event)
    verdict = apply(with_counters, verdict, counters, table.operator != NONE)
    table = table.assign(**_fields(verdict, "category", "unit", "precision", "basis", "reason"))
    position, leader = np.arange(len(table)), leaders(calls, carrying)
    speaker = np.where(carrying, position, leader)  # a helper is listed with the precision that its call ran in
    return table.assign(
        traits=traits,
        counters=counters,
        carrying=carrying,
        has_flops=verdict.test(lambda each: each.has_flops),
        call_unit=table.unit[speaker],
        call_precision=table.precision[speaker],
        calls=leader == position,
        launches=np.ones(len(table), bool),
    )


def _obstacles(table: Launches) -> Coded[str | None]:
    """MKL logs a call that it rejected like any other. Only its time shows that."""
    rows = indices(table.op.test(lambda op: op and op.startswith(BLAS)))
    flops = table.work[rows].map(lambda work: work.flops).array(float)
    rows = rows[flops > _BEYOND_ANY_CPU * table.duration_ns[rows]]
    return table.obstacle.replace(rows, Coded.full(len(rows), reasons.CALL_FAILED))


def _placed(
    events: Events, table: Launches, context: Context, places: Array, steps: StepSpans, work_at: _WorkAt
) -> Launches:
    """A replayed kernel has the step and labels of its replay, and the module and phase of its capture."""
    unfused = context.owner(Spans(events, events.name.isin("aten::_scaled_dot_product_attention_math")), table.origin)
    dtype = apply(
        lambda work, inside: (work.dtype or "unknown") if inside else None,
        work_at(unfused),
        unfused != NONE,
    )
    (module, module_class), construct = context.module(places), context.construct(places, table.host_call)
    source = apply(
        lambda line, compiled: line._replace(near=True) if line and compiled else line,
        sources(events, context, places),
        construct.isin("compiled code"),
    )
    return table.assign(
        step=step_numbers(events, steps, np.where(table.unlinked, table.event, table.host_call)),
        labels=context.labels(table.host_call),
        module=module,
        module_class=module_class,
        model=context.model(places),
        source=source.distinct(),
        construct=construct,
        phase=context.phase(places),
        math_attention=dtype.distinct(),
    )


def _fields(records: Coded[Any], *names: str) -> dict[str, Coded[Any]]:
    return {name: records.map(attrgetter(name)).distinct() for name in names}
