"""Mends events that would mislead the join. The trace itself stays as it was observed."""

import re
from functools import partial

import numpy as np

from torchflops.analysis.devices.kernels import classify
from torchflops.analysis.formulas.registry import Formulas
from torchflops.analysis.join.context import BACKWARD_NODE
from torchflops.analysis.join.graphs import KERNEL_LAUNCH
from torchflops.analysis.join.opaque_code import with_opaque_code
from torchflops.columns import NONE, Array, Coded, apply, indices, lookup, mask_of, take
from torchflops.markers import CUBLAS_PRODUCT
from torchflops.trace import Trace
from torchflops.trace.events import DEVICE_CATEGORIES, Events, from_attributes, to_attributes
from torchflops.trace.spans import Spans

_TRIANGULAR = re.compile("syrk|herk|syr2k|her2k|trmm")
_COMPLEX = {
    "c10::complex<double>": re.compile(r"cf64|zgemm|z\d+gemm|gemv.*double2"),
    "c10::complex<float>": re.compile(r"cf32|[_\d]cgemm|c\d+(tf32)?gemm|gemv.*float2"),
}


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


def with_node_numbers(events: Events) -> Events:
    """A backward node's outer event lacks its link to the forward pass if a hook, as FSDP2's, ran first inside it."""
    is_node = events.name.test(BACKWARD_NODE.match)
    if not (is_node & (events.sequence == NONE) & ~events.name.test(lambda name: "AccumulateGrad" in name)).any():
        return events
    inner = indices((events.forward_thread > 0) & ~is_node)
    outer = Spans(events, is_node).around(inner)
    inner, outer = (each[take(events.sequence, outer, 0) == NONE] for each in (inner, outer))
    sequence, forward_thread = events.sequence.copy(), events.forward_thread.copy()
    sequence[outer], forward_thread[outer] = sequence[inner], forward_thread[inner]
    return events.assign(sequence=sequence, forward_thread=forward_thread)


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


def with_cublas_launches(events: Events) -> Events:
    """cuBLAS marks only the start of a product. It lasts over the first kernel that computes, and that one's kin."""
    products = indices(events.category.isin("op") & events.name.isin(CUBLAS_PRODUCT))
    if not len(products := products[events.attributes[products].test(lambda text: '"routine"' not in (text or ""))]):
        return events
    kernels = indices(events.category.isin("kernel"))
    rows = np.append(products, indices(events.category.isin("runtime") & events.name.test(KERNEL_LAUNCH.match)))
    rows = rows[np.lexsort((events.start_ns[rows], events.thread[rows]))]
    names = events.name.take(take(kernels, lookup(events.correlation[kernels], events.correlation[rows])), "").tolist()
    is_product, durations = mask_of(products, len(events))[rows], events.duration_ns.copy()
    for at in indices(is_product).tolist():
        computing: str | None = None
        for each in range(at + 1, len(rows)):
            kernel = classify(names[each])
            is_kin = names[each] and (
                names[each] == computing or (kernel.role, kernel.category) == ("helper", "matmul")
            )
            if (
                is_product[each]
                or events.thread[rows[each]] != events.thread[rows[at]]
                or not (computing is None or is_kin)
            ):
                break
            computing = computing if kernel.role == "helper" else names[each]
            durations[rows[at]] = (
                events.start_ns[rows[each]] + events.duration_ns[rows[each]] // 2 + 1 - events.start_ns[rows[at]]
            )
    return events.assign(duration_ns=durations)


def with_what_kernels_tell(events: Events) -> Events:
    """cuBLAS logs a triangular product as a whole one, and NVTX does not say that operands are complex."""
    products = events.name.isin(CUBLAS_PRODUCT)
    typeless = events.input_types.test(lambda text: text and '"unknown"' in text)
    if not (products.any() or typeless.any()):
        return events

    def operators(wanted: Array, pattern: re.Pattern[str]) -> Array:
        kernels = indices(events.category.isin("kernel") & events.name.test(pattern.search))
        return indices(Spans(events, wanted).holding(events.host_calls(kernels)))

    halves = operators(products, _TRIANGULAR)
    marked = events.attributes[halves].map(lambda text: to_attributes(from_attributes(text) | {"triangular": True}))
    types = events.input_types
    for kind, pattern in _COMPLEX.items():
        rows = operators(typeless, pattern)
        types = types.replace(rows, types[rows].map(partial(_with_type, kind)))
    return events.assign(attributes=events.attributes.replace(halves, marked), input_types=types)


def _with_type(kind: str, types: str | None) -> str | None:
    return types and types.replace("unknown", kind)


def with_qr_modes(events: Events) -> Events:
    """Only if it forms Q does torch both copy and slice. It copies twice if Q is square and R has the input's size."""
    if not len(calls := indices(events.name.isin("aten::linalg_qr"))):
        return events
    inner = ("aten::copy_", "aten::slice", "aten::clone", "aten::triu", "aten::triu_")
    spans = Spans(events, events.name.isin("aten::linalg_qr", *inner))

    parents, names, starts = spans.parents, events.name[spans.rows], events.start_ns[spans.rows]
    triangles = indices(names.isin("aten::triu", "aten::triu_"))
    is_early = starts < take(starts[triangles], lookup(parents[triangles], parents))  # later copies fill `out=`

    def children(name: str) -> Array:
        return np.bincount(parents[names.isin(name) & is_early], minlength=len(events))[calls]

    copies, slices = children("aten::copy_"), children("aten::slice")
    modes = Coded(np.select([copies * slices == 0, copies > 1], [0, 1], 2), ["r", "complete", "reduced"])
    marked = apply(
        lambda text, mode: to_attributes(from_attributes(text) | {"mode": mode}), events.attributes[calls], modes
    )
    return events.assign(attributes=events.attributes.replace(calls[copies + slices > 0], marked[copies + slices > 0]))


def corrected(trace: Trace, formulas: Formulas, untimed: Array) -> Trace:
    events = with_node_numbers(without_tangents(with_launch_times(trace.events, untimed), formulas))
    events = with_qr_modes(with_what_kernels_tell(with_cublas_launches(events)))
    return Trace(with_opaque_code(events, trace.metadata.observed), trace.metadata)
