"""Finds the calls of a backward pass that repeat the forward pass, and so are no part of a model's FLOPs."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from torchflops.analysis.formulas.work import Gemm
from torchflops.analysis.join.context import Context
from torchflops.analysis.join.tables import Launches
from torchflops.columns import NONE, Array, Groups, indices, lookup, take
from torchflops.trace.events import Events

_Product = tuple[Gemm, str | None]
"""With its layout."""


def recomputed(events: Events, context: Context, table: Launches, places: Array) -> Array:
    operators = np.where(table.has_flops, table.operator, NONE)
    places = np.where(table.has_flops, places, NONE)
    node = context.backward_node(places)
    if not (node != NONE).any():
        return np.zeros(len(table), bool)
    calls = Groups.of(*(events.columns[name].take(operators, None) for name in ("name", "input_dims", "input_strides")))
    as_in_forward = (node != NONE) & calls.max(node == NONE)[calls.ids]
    compiled = events.name.take(node, "").test(lambda name: name.endswith("CompiledFunctionBackward"))
    is_product = table.gemm.test(bool)
    # An eager checkpoint enables gradients again. So does create_graph=True, but for calls that the forward never made.
    repeats: Array = as_in_forward & (context.with_gradients(operators) | (compiled & ~is_product))
    repeats |= as_in_forward & ~compiled & _amid_a_repeat(events, context, operators, node)
    if (undecided := compiled & is_product & ~repeats).any():
        repeats |= _compiled_repeats(context, table, places, np.where(undecided, node, NONE))
    return repeats


def _amid_a_repeat(events: Events, context: Context, operators: Array, node: Array) -> Array:
    """A checkpoint also repeats what it holds under no_grad. A node's own gradients come only after its repeat."""
    repeated = indices(events.differentiable)
    holders = context.backward_node(repeated)
    repeated, holders = repeated[holders != NONE], holders[holders != NONE]
    nodes = Groups.of(holders)
    last_ns = take(nodes.max(events.start_ns[repeated]), lookup(holders[nodes.first], node), np.iinfo(np.int64).min)
    is_reentrant = events.name.take(node, "").test(lambda name: name.endswith("CheckpointFunctionBackward"))
    amid: Array = is_reentrant | (take(events.start_ns, operators) < last_ns)
    return amid


def _compiled_repeats(context: Context, table: Launches, places: Array, node: Array) -> Array:
    """Compiled code leaves no sign of a checkpoint, so each backward's products are held against its forward's."""
    rows = indices(table.has_flops & table.gemm.test(bool))
    rows = rows[Groups.of(table.call[rows]).first]
    forwards = _products_by(table, rows, context.compiled_function(places[rows]))
    backwards = _products_by(table, rows, node[rows])
    nodes = np.array(list(backwards), np.int64)
    repeated = [
        operator
        for backward, forward in zip(backwards.values(), context.forward_of(nodes).tolist(), strict=True)
        for operator in repeats_in(forwards.get(forward, {}), backward)
    ]
    return np.isin(table.operator, repeated)


def _products_by(table: Launches, rows: Array, owners: Array) -> dict[int, dict[int, _Product]]:
    found: dict[int, dict[int, _Product]] = {}
    rows, owners = rows[owners != NONE], owners[owners != NONE]
    calls = table.select("operator", "gemm", "layout")[rows].records()
    for owner, call in zip(owners.tolist(), calls, strict=True):
        found.setdefault(owner, {})[call["operator"]] = call["gemm"], call["layout"]
    return found


def repeats_in(forward: dict[int, _Product], backward: dict[int, _Product]) -> Iterator[int]:
    """A product that looks like one of the forward's is a repeat, unless a gradient could look the same.

    Then it is one only beyond the two gradients that each product of its sizes may have.
    """
    left = Counter(forward.values())
    gradients = {each for product in left for each in _gradients(*product)}
    spare = Counter(_sizes(gemm) for gemm, _ in backward.values())
    spare.subtract([_sizes(gemm) for gemm, _ in forward.values()] * 2)
    for operator, product in sorted(backward.items(), key=lambda each: each[1] in gradients):
        if left[product] > 0 and (product not in gradients or spare[_sizes(product[0])] > 0):
            left[product] -= 1
            spare[_sizes(product[0])] -= 1
            yield operator


def _sizes(gemm: Gemm) -> tuple[int, ...]:
    return gemm.batch, *sorted(gemm[1:])


def _gradients(gemm: Gemm, layout: str | None) -> Iterator[_Product]:
    """The saved operand keeps its place in memory, and the incoming gradient may lie either way.

    For a transposed operand, autograd computes the transpose of the gradient.
    """
    batch, m, n, k = gemm
    a, b = list(layout or "??")
    flipped = {"n": "t", "t": "n", "?": "?"}
    for free in "nt":
        ways = [((m, k, n), free + flipped[b]), ((k, n, m), flipped[a] + free)]
        ways += [((k, m, n), b + free)] * (a == "t") + [((n, k, m), free + a)] * (b != "n")
        yield from ((Gemm(batch, *sizes), layout and lies) for sizes, lies in ways)
