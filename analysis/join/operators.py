"""Decides which operator owns each piece of work, so that each FLOP counts once, and which of them ran on the host."""

import re
from dataclasses import dataclass

import numpy as np

from torchflops.analysis.formulas.registry import UNMODELLED, Formulas
from torchflops.analysis.join.works import works
from torchflops.columns import NONE, Array, Groups, indices, mask_of, take
from torchflops.trace import Trace
from torchflops.trace.events import DEVICE_CATEGORIES, Events, from_attributes
from torchflops.trace.spans import Spans

# Of a stock trace's operators, these show that the CPU computed what encloses them, or that nothing did.
# A factorisation may allocate as a fake call does, but it also copies its operand.
_HOST_EVIDENCE = re.compile(r"resolve_conj|mkl|_for_cpu|slow_conv|thnn_conv|nnpack|^cpp_fused_")
_FAKE_EVIDENCE = ("aten::new_empty", "PythonDispatchMode")
_BOOKKEEPING = ("PythonDispatchMode", "aten::detach", "detach", "aten::alias")
_COMPUTES = re.compile(r"(?!autograd::|torch::|profiler::|prim::|_?c10d|inductor::|fsdp::)\w+::\w+$")


def owning_operators(trace: Trace, formulas: Formulas) -> Spans:
    """Spans that do not nest: regions, and operators with a formula."""
    events = trace.events
    is_op = events.category.isin("op")
    formula = events.name.map(formulas.get)
    unmodelled = is_op & formula.isin(UNMODELLED)
    modelled = (is_op & formula.test(bool) & ~unmodelled) | events.category.isin("region")
    if (weak := modelled & formula.test(lambda each: each and each.last_resort)).any():
        modelled &= ~_outranked(trace, formulas, Spans(events, modelled & ~weak), indices(weak))
    if unmodelled.any():  # inside an operator with a formula, one without is only its way of working
        unmodelled[indices(unmodelled)] = Spans(events, modelled).around(indices(unmodelled)) == NONE
    nested = Spans(events, modelled | unmodelled)
    inner, outer = nested.rows[nested.parents != NONE], nested.parents[nested.parents != NONE]
    # The same operator inside itself was dispatched again, by autocast, vmap or a tensor subclass.
    again = events.name.codes[inner] == events.name.codes[outer]
    yields = is_op[outer] & (again | formula[outer].test(lambda each: each and each.yields_to_inner))
    return Spans(events, nested.rows[~mask_of(outer[yields], len(events))[nested.rows]]).outermost()


def _outranked(trace: Trace, formulas: Formulas, operators: Spans, weak: Array) -> Array:
    """Marks the last resorts inside an operator, or else that operator, if they have a count and it has none."""
    outer = operators.around(weak)
    weak, outer = weak[outer != NONE], outer[outer != NONE]
    is_better = works(trace, formulas, outer).test(lambda work: work.basis == "unknown")
    is_better[is_better] = works(trace, formulas, weak[is_better]).test(lambda work: work.flops)
    replaced = mask_of(outer[is_better], len(trace.events))
    outranked: Array = replaced | mask_of(weak[~replaced[outer]], len(trace.events))
    return outranked


@dataclass(frozen=True)
class HostWork:
    rows: Array
    maybe_on_gpu: Array
    """A GPU was there but nothing of it was recorded, so these rows may only have launched their work."""
    launches_lost: Array
    """Operators and replays that used the GPU after Kineto's buffer had filled, which ends runtime calls too."""


def host_work(trace: Trace, owners: Spans, launches: Array, launches_are_missing: bool) -> HostWork:
    """Owning operators that the CPU computed; in a trace without GPU work, all other outermost operators too.

    That an operator launched nothing shows that it ran on the host only if every kernel has its launch.
    """
    events = trace.events
    rows = owners.holding_none_of(launches)
    has_gpu_work = events.category.isin(*DEVICE_CATEGORIES).any()
    last_call_ns = events.start_ns[events.category.isin("runtime")].max(initial=0) if has_gpu_work else np.inf
    replays = indices(events.category.isin("replay") & (events.start_ns > last_call_ns))
    if has_gpu_work and not len(rows):
        return HostWork(rows, np.zeros(0, bool), replays)
    is_op = events.category.isin("op")

    def holds(evidence: Array) -> Array:
        return mask_of(owners.around(indices(is_op & evidence)), len(events))[rows]

    device = events.tensor_device[rows]
    on_host = device.isin("cpu") | (device.isin(None) & holds(events.name.test(_HOST_EVIDENCE.search)))
    compiling = Spans(events, events.name.test(lambda name: name.endswith("(dynamo_timed)")))
    is_inner = ~mask_of(rows, len(events)) & ~events.name.isin(*_BOOKKEEPING)
    # Before torch 2.10, a fake result from the cache shows only as a detached allocation.
    allocation = events.name.isin("aten::empty_strided")
    from_cache = holds(allocation) & holds(events.name.isin("aten::detach")) & ~holds(is_inner & ~allocation)
    fake = (compiling.around(rows) != NONE) | (
        ((holds(events.name.isin(*_FAKE_EVIDENCE)) & ~holds(events.name.isin("aten::copy_"))) | from_cache)
        & events.name[rows].test(lambda name: name.startswith("aten::"))
    )
    is_region = ~is_op[rows]
    blind = bool(trace.metadata.gpus) and not has_gpu_work
    unsure = ~on_host & blind & (device.isin("cuda") | (device.isin(None) & (not trace.metadata.observed.host_work)))
    lost = (device.isin("cuda") & has_gpu_work) | (
        device.isin(None) & ~(on_host | fake | is_region) & (events.start_ns[rows] > last_call_ns)
    )
    # An operator's event does not show that it ran. A checkpoint stops repeating just before its last product, and a
    # selective one looks the result up. One that computes dispatches at least one other operator.
    hollow = ~is_region & ~holds(is_inner)
    skipped = hollow & (
        holds(events.name.isin("PythonDispatchMode")) | _repeats_in_vain(events, rows, owners.rows, rows[hollow])
    )
    lost &= ~skipped
    ran = ~(lost | skipped) & (
        on_host | is_region | (device.isin(None) & ~fake & (not launches_are_missing)) | (device.isin("cuda") & blind)
    )
    ran &= events.attributes[rows].test(lambda text: from_attributes(text).get("finished", True))
    others = rows[:0] if has_gpu_work or unsure[ran].any() else _other_operators(events, owners, compiling)
    return HostWork(
        np.concatenate([rows[ran], others]),
        np.pad(unsure[ran], (0, len(others))),
        np.concatenate([rows[lost], replays]),
    )


def _repeats_in_vain(events: Events, rows: Array, owners: Array, hollow: Array) -> Array:
    """Of the operators that a backward node runs with gradients enabled: the last, and any that does more elsewhere.

    The latter is the only sign of a looked-up result before torch 2.10.
    """
    repeated = indices(events.differentiable & ~events.name.isin(*_BOOKKEEPING))
    nodes = Spans(events, events.forward_thread > 0).around(repeated)
    repeated, groups = repeated[nodes != NONE], Groups.of(nodes[nodes != NONE])
    starts = events.start_ns[repeated]
    last = mask_of(repeated[starts == groups.max(starts)[groups.ids]], len(events))
    calls = Groups.of(*events.select("name", "input_dims", "input_types", "input_strides")[owners].columns.values())
    does_more = mask_of(owners[calls.max(~np.isin(owners, hollow))[calls.ids]], len(events))
    in_vain: Array = (last | (does_more & mask_of(repeated, len(events))))[rows]
    return in_vain


def _other_operators(events: Events, owners: Spans, compiling: Spans) -> Array:
    """The outermost operators that neither hold an owning one nor lie inside one."""
    operators = Spans(events, events.category.isin("op") & events.name.test(_COMPUTES.match))
    excluded = operators.holding(owners.rows)
    rows = operators.rows[~excluded[operators.rows] & take(excluded, operators.parents, True)]
    kept: Array = rows[(owners.around(rows) == NONE) & (compiling.around(rows) == NONE)]
    return kept
