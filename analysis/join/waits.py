"""The calls in which the host waited for the GPU."""

import re

import numpy as np

from torchflops.analysis.join.context import Context
from torchflops.analysis.join.lines import sources
from torchflops.analysis.join.steps import StepSpans, step_numbers
from torchflops.analysis.join.tables import Launches, Source
from torchflops.columns import NONE, Array, Coded, Integers, Mask, Table, apply, indices, lookup
from torchflops.trace.events import Events
from torchflops.trace.spans import Spans

_SYNCHRONISES = re.compile(r"(cu|hip)\w*Synchronize|hipMemcpyWithStream|cudaMemcpy$")
_BLOCKED_NS = 100_000  # a launch or copy that takes this long waits for room in the queue, or for its turn
_AS_WRITTEN = {
    "aten::item": ".item()",
    "aten::is_nonzero": "A tensor used as a condition",
    "aten::index": "Indexing by a mask, or by indices on the host,",
    "aten::index_put_": "Assigning by a mask, or by indices on the host,",
}


class Waits(Table):
    call: Coded[str]
    """As the program has it."""
    step: Coded[int | None]
    labels: Coded[tuple[str, ...]]
    module: Coded[str | None]
    source: Coded[Source | None]
    duration_ns: Integers
    ahead_ns: Integers
    """Of that, for how long the GPU still worked."""
    drains: Mask
    """It lasts until the GPU has nothing left to do. A synchronisation after all work is the profiler's."""


def host_waits(events: Events, context: Context, table: Launches, steps: StepSpans) -> Waits:
    calls = indices(events.category.isin("runtime"))
    calls = calls[events.name[calls].test(_SYNCHRONISES.match) | (events.duration_ns[calls] > _BLOCKED_NS)]
    copied = table.kernel.take(lookup(table.host_call, calls), "")
    synchronises = events.name[calls].test(_SYNCHRONISES.match) | copied.test(lambda name: "Pageable" in name)
    waiting = synchronises | ~copied.isin("")
    calls, synchronises = calls[waiting], synchronises[waiting]
    launchers = table.host_call[table.kind.isin("kernel") & (table.host_call != NONE)]
    own = np.isin(events.thread[calls], events.thread[launchers])  # another thread's wait holds nothing up
    calls, synchronises = calls[own], synchronises[own]
    is_aten = events.name.test(lambda name: name.startswith("aten::"))
    operators = Spans.over(events, is_aten, calls).outermost().around(calls)
    return Waits(
        call=apply(_as_written, events.name.take(operators, None), events.name[calls]).distinct(),
        step=step_numbers(events, steps, calls),
        labels=context.labels(calls),
        module=context.module(calls)[0],
        source=sources(events, context, calls) if len(calls) else Coded.full(0, None),
        duration_ns=events.duration_ns[calls],
        ahead_ns=_busy_during(table, events.start_ns[calls], events.duration_ns[calls]),
        drains=synchronises
        & ~events.name[calls].test(lambda name: "Event" in name)
        & ((operators != NONE) | (events.start_ns[calls] < events.start_ns[launchers].max(initial=0))),
    )


def _busy_during(table: Launches, starts: Array, lengths: Array) -> Array:
    busy = np.append(0, np.cumsum(table.busy_ns * table.on_gpu))
    ends = np.maximum.accumulate(table.start_ns + table.duration_ns * table.on_gpu)
    first, last = np.searchsorted(ends, starts), np.searchsorted(table.start_ns, starts + lengths)
    during: Array = (busy[last] - busy[first]).clip(0, lengths).astype(np.int64)
    return during


def _as_written(operator: str | None, call: str) -> str:
    if not operator:
        return "torch.cuda.synchronize()" if "DeviceSync" in call else call
    if operator in ("aten::to", "aten::_to_copy", "aten::copy_"):
        return "A blocking copy, as by .cpu(), .tolist() or .to(device),"
    return _AS_WRITTEN.get(operator, operator.replace("aten::", "torch.").replace(".linalg_", ".linalg.") + "()")
