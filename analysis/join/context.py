"""Where in the program each launch was: its labels, module and phase."""

import re
from functools import cached_property

import numpy as np

from torchflops.analysis.join.spans import Spans
from torchflops.columns import NONE, Array, Coded, Groups, Table, apply, indices, lookup, mask_of, take

PHASES = ("forward", "backward", "optimizer")
_BACKWARD_NODE = re.compile(r"autograd::engine::evaluate_function")
_OPTIMIZER = re.compile(r"Optimizer\.(step|zero_grad)#")
_TORCHS_OWN_LABEL = re.compile(r"ProfilerStep[#*]|## Call CompiledFxGraph|Torch-Compiled Region|.*\(dynamo_timed\)$")
_MODULE_FRAME = "nn.Module: "


class Context:
    """Answers for host events, given as rows of the trace."""

    def __init__(self, events: Table) -> None:
        self._events = events
        self._is_op = events.category.isin("op")
        is_node = self._is_op & events.name.test(_BACKWARD_NODE.match)
        self._nodes = Spans(events, is_node if is_node.any() else self._is_op & (events.forward_thread > 0))
        # Only an operator that runs with gradients enabled has a sequence number and no forward thread.
        self._differentiable = self._is_op & (events.sequence != NONE) & (events.forward_thread <= 0)

    def phase(self, rows: Array) -> Coded[str | None]:
        optimizer = Spans(self._events, self._events.name.test(_OPTIMIZER.match)).around(rows)
        # An optimizer such as L-BFGS runs the model inside its step.
        in_optimizer = (optimizer != NONE) & ~self._starts_after(self._modules.around(rows), optimizer)
        choices = [rows == NONE, self._nodes.around(rows) != NONE, in_optimizer]
        return Coded(np.select(choices, [3, 1, 2], 0), [*PHASES, None])

    def labels(self, rows: Array) -> Coded[tuple[str, ...]]:
        """The labels around each event, from the outermost in."""
        events = self._events
        is_label = events.category.isin("label", "region") & ~events.name.test(_TORCHS_OWN_LABEL.match)
        spans = Spans(events, is_label)
        label = spans.around(rows)
        # The GPU's backward pass has a thread of its own, and runs while the labelled thread waits.
        waiting = indices((label == NONE) & (self._nodes.around(rows) != NONE))
        threads = take(events.thread, self._forward_of(self._nodes.around(rows[waiting])))
        if len(spans.rows):
            threads[threads == NONE] = events.thread[spans.rows[np.argmax(events.duration_ns[spans.rows])]]
        label[waiting] = spans.at(events.start_ns[rows[waiting]], threads)
        return _paths(events.name, spans, label)

    def module(self, rows: Array) -> Coded[str | None]:
        module = self.owner(self._modules, rows)
        if self._events.category.isin("module").any():
            return self._events.name.take(module, None)
        frames = _paths(self._events.name, self._modules, module)
        return frames.map(lambda path: ".".join(name.removeprefix(_MODULE_FRAME) for name in path) or None)

    def owner(self, spans: Spans, rows: Array) -> Array:
        """The span around each event. A backward launch belongs to the span whose forward it differentiates."""
        span = spans.around(rows)
        if len(spans.rows):
            node = self._nodes.around(rows)
            differentiating = indices((node != NONE) & ~self._starts_after(span, node))
            span[differentiating] = spans.around(self._forward_of(node[differentiating]))
        return span

    def recomputed(self, rows: Array) -> Array:
        """Checkpointing runs forward operators again, with gradients enabled, inside the backward pass."""
        events, node = self._events, self._nodes.around(rows)
        if not (node != NONE).any():
            return np.zeros(len(rows), bool)
        again = self._starts_after(Spans(events, self._differentiable).around(rows), node) & (node != NONE)
        # So does create_graph=True, but with calls that the forward pass never made.
        calls = Groups.of(*(events.columns[name].take(rows, None) for name in ("name", "input_dims", "input_strides")))
        repeats: Array = again & calls.max(node == NONE)[calls.ids]
        return repeats

    @cached_property
    def _modules(self) -> Spans:
        events = self._events
        frames = events.category.isin("python") & events.name.test(lambda name: name.startswith(_MODULE_FRAME))
        return Spans(events, marked if (marked := events.category.isin("module")).any() else frames)

    def _starts_after(self, rows: Array, others: Array) -> Array:
        later: Array = (rows != NONE) & (take(self._events.start_ns, rows) >= take(self._events.start_ns, others))
        return later

    def _forward_of(self, nodes: Array) -> Array:
        """The operator that made each backward node: the last with the node's sequence number on its thread."""
        events, forward = self._events, np.full(len(nodes), NONE)
        if not len(nodes):
            return forward
        candidates = indices(self._differentiable)
        candidates = candidates[np.argsort(-events.start_ns[candidates], kind="stable")]
        by_thread = [candidates[rows] for rows in Groups.of(events.thread[candidates]).rows()]
        # A node names its forward thread by torch's own number: take the thread that has most of its sequence numbers.
        for asked in Groups.of(events.forward_thread[nodes]).rows():
            sequences = events.sequence[nodes[asked]]
            found = [take(rows, lookup(events.sequence[rows], sequences)) for rows in by_thread]
            earlier = [np.where(self._starts_after(each, nodes[asked]), NONE, each) for each in found]
            forward[asked] = max(earlier, key=lambda rows: int((rows != NONE).sum()), default=NONE)
        return forward


def _paths(names: Coded[str], spans: Spans, innermost: Array) -> Coded[tuple[str, ...]]:
    parent = np.full(len(names), NONE)
    parent[spans.rows] = spans.parents
    ends = indices(mask_of(innermost, len(names)))
    paths: Coded[tuple[str, ...]] = Coded.full(len(ends), ())
    level = ends
    while (level != NONE).any():
        paths = apply(lambda name, path: path if name is None else (name, *path), names.take(level, None), paths)
        level = take(parent, level)
    return paths.take(lookup(ends, innermost), ())
