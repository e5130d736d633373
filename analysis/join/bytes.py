"""Bytes for the kernels whose operator's arguments do not give them alone."""

import re
from math import prod

import numpy as np

from torchflops.analysis.formulas.arguments import itemsize_of, parse_arguments, tensors_in
from torchflops.analysis.join.tables import Launches
from torchflops.columns import NONE, Array, Groups, indices
from torchflops.trace.events import Events

_CHUNK = 65536  # of one tensor, for each block of multi_tensor_apply_kernel
_ALIKE = 1.05
_TYPE = r"(c10::complex<\w+>|[\w: ]+)"
_CAT = re.compile(rf"CatArrayBatchedCopy\w*<(?:.*?OpaqueType<(\d+)u?>|{_TYPE},)")
_FUNCTOR = re.compile(rf"multi_tensor_apply_kernel<at::native::.*?(\w+)Functor<{_TYPE}(?:, ([\w: ]+))?(?:, (\d))?")


def with_inferred_bytes(events: Events, table: Launches) -> Launches:
    table = table.assign(bytes=np.where(table.bytes > 0, table.bytes, _of_lists(events, table)))
    return table.assign(bytes=np.where(table.operator == NONE, _as_their_twins(table), table.bytes))


def _of_lists(events: Events, table: Launches) -> Array:
    each_element = table.kernel.map(_bytes_an_element).array(float)
    if not len(rows := indices((each_element > 0) & (table.operator != NONE))):
        return each_element * 0
    calls, elements = Groups.of(table.call[rows]), table.work[rows].map(lambda work: work.elements or 0).array(float)
    chunked = table.kernel[rows].test(_FUNCTOR.search)
    blocks = table.grid[rows].map(lambda grid: prod(map(int, re.findall(r"\d{1,10}", grid or "0")))).array(float)
    if (unlisted := chunked & (elements == 0)).any():
        groups = _parameter_groups(events)
        elements[unlisted] = [groups.get(each, 0) for each in calls.sum(blocks)[calls.ids][unlisted].tolist()]
    weight = np.where(chunked & (blocks > 0), blocks, np.maximum(table.duration_ns[rows], 1))
    found = np.zeros(len(table))
    found[rows] = each_element[rows] * elements * weight / calls.sum(weight)[calls.ids]
    return found


def _bytes_an_element(kernel: str) -> int:
    """Read and written, by the types and the numbers of lists in the kernel's name."""
    if found := _CAT.search(kernel):
        return 2 * (int(found[1]) if found[1] else itemsize_of(found[2]))
    if not (found := _FUNCTOR.search(kernel)):
        return 0
    name, size, second, read = found[1], itemsize_of(found[2]), found[3] or "", int(found[4] or 0)
    if name.startswith("Fused"):  # all but the gradient are written back
        return size * (2 * int(second) - 1) if second.isdecimal() else 0
    if name == "Copy":
        return size + itemsize_of(second)
    return size if name in ("LpNorm", "LpMax", "Zero") else size * (read + 1) * bool(read)


def _parameter_groups(events: Events) -> dict[int, int]:
    """Elements by chunks, for the lists that an optimizer is likely to have: all weights, the matrices, the rest."""
    rows = indices(events.name.isin("torch::autograd::AccumulateGrad"))
    calls = Groups.of(events.input_dims[rows].distinct())
    counts = calls.sum(np.ones(len(rows), np.int64))
    passes = max(int(np.gcd.reduce(counts)), 1)
    weights = []
    for dims, count in zip(events.input_dims[rows[calls.first]].tolist(), counts.tolist(), strict=True):
        try:
            weights += tensors_in(parse_arguments(dims or "[]", None, None, None))[:1] * (count // passes)
        except (TypeError, ValueError):
            return {}
    groups = weights, [each for each in weights if each.shape[1:]], [each for each in weights if not each.shape[1:]]
    return {
        copies * sum(-(-each.numel // _CHUNK) for each in group): copies * sum(each.numel for each in group)
        for group in groups
        for copies in range(1, min(passes, 64) + 1)  # every shape may come twice in one pass
        if passes % copies == 0
    }


def _as_their_twins(table: Launches) -> Array:
    """A kernel without an operator moves what all others of its name and grid do, if these agree."""
    eligible = ~table.has_flops & table.kind.isin("kernel") & ~table.grid.isin(None) & (table.operator != NONE)
    if not (table.operator == NONE).any():
        return table.bytes
    twins, known = Groups.of(table.kernel, table.grid), eligible & (table.bytes > 0)
    most, least = twins.max(table.bytes * known), twins.min(np.where(known, table.bytes, np.inf))
    return np.where(table.bytes > 0, table.bytes, np.where(most <= _ALIKE * least, most, 0)[twins.ids])
