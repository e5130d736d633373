"""Compiled code that leaves no event on a CPU, and so must not pass for a zero."""

import re

import numpy as np

from torchflops.analysis.formulas.opaque import INDUCTOR_CODE, TORCHSCRIPT_CODE
from torchflops.columns import NONE, Array, Coded, indices, mask_of, take
from torchflops.markers import CPP_WRAPPER
from torchflops.trace.events import DEVICE_CATEGORIES, Events, event_table
from torchflops.trace.metadata import Observed
from torchflops.trace.spans import Spans

_WITH_OUT = re.compile(r"\[(\[[\d,]*\],){2}(.*\[\],)?\[[\d,]+\]\]")  # the last argument is a tensor


def with_opaque_code(events: Events, observed: Observed) -> Events:
    """Each stretch between its operators becomes an operator."""
    if events.category.isin(*DEVICE_CATEGORIES, "runtime").any():
        return events
    wrappers = events.name.isin(CPP_WRAPPER)
    graphs = events.name.test(lambda name: name.startswith("## Call CompiledFxGraph"))
    if not graphs.any():
        graphs = _unlabelled_graphs(events)
    if observed.cpp_kernels:
        graphs[indices(graphs)] = Spans(events, wrappers).around(indices(graphs)) != NONE
    graphs |= wrappers
    conversions = indices(events.name.isin("aten::to_mkldnn"))
    if not (graphs.any() or len(conversions)):
        return events
    operators = Spans(events, events.category.isin("op") | graphs)
    parents = np.full(len(events), NONE)
    parents[operators.rows] = operators.parents
    scripts = mask_of(parents[conversions], len(events)) & events.name.test(str.isidentifier)
    holders, children = indices(graphs | scripts), indices(take(graphs | scripts, parents, False))
    ends = events.start_ns + events.duration_ns

    def in_order(of_holders: Array, of_children: Array) -> tuple[Array, Array]:
        owners, times = np.append(holders, parents[children]), np.append(of_holders[holders], of_children[children])
        order = np.lexsort((times, owners))
        return owners[order], times[order]

    (owners, begin), (_, end) = in_order(events.start_ns, ends), in_order(ends, events.start_ns)
    owners, begin, end = (each[end - begin > 2] for each in (owners, begin, end))
    stretches = event_table(
        len(owners),
        category=Coded.full(len(owners), "op"),
        name=Coded(scripts[owners], [INDUCTOR_CODE, TORCHSCRIPT_CODE]),
        tensor_device=Coded.full(len(owners), "cpu"),
        start_ns=begin + 1,
        duration_ns=end - begin - 2,
        thread=events.thread[owners],
    )
    return Events.concat([events, stretches.select(*events.columns)])


def _unlabelled_graphs(events: Events) -> Array:
    """Before torch 2.9, Inductor shows only by compiled calls that hold no operator, or a product with `out=`."""
    regions = events.name.test(lambda name: name.startswith(("Torch-Compiled Region", "CompiledFunction")))
    spans, operators = Spans(events, regions), events.name.test(lambda name: name.startswith("aten::"))
    products = indices(events.name.isin("aten::mm", "aten::bmm", "aten::addmm"))
    with_out = products[events.input_dims[products].test(lambda dims: dims and _WITH_OUT.fullmatch(dims))]
    return regions & bool(spans.holding(with_out).any() or len(spans.holding_none_of(indices(operators))))
