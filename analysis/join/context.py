"""Where in the program each launch was: its labels, module and phase."""

import re
from functools import cached_property
from itertools import chain

import numpy as np

from torchflops.analysis.join.forwards import ForwardOperators
from torchflops.analysis.join.phases import updates_weights
from torchflops.analysis.join.tables import CONSTRUCTS, PHASES, Construct, Phase
from torchflops.columns import NONE, Array, Coded, Groups, apply, indices, take
from torchflops.trace.events import Events, from_attributes
from torchflops.trace.spans import Spans

BACKWARD_NODE = re.compile(r"autograd::engine::evaluate_function")
_TORCHS_OWN_LABEL = re.compile(
    r"ProfilerStep[#*]|gloo:|## Call CompiledFxGraph|Torch-Compiled Region|.*\(dynamo_timed\)$"
)
_MODULE_FRAME = "nn.Module: "
_COMPILED = re.compile(r"Torch-Compiled Region|## Call CompiledFxGraph|CompiledFunction|triton_(poi|red|per|tem|for)_")
_AUTOCASTS = re.compile(r"aten::(linear|conv\w*d|matmul|b?mm|addmm|einsum|scaled_dot\w*|(layer|group)_norm)$")
_LOSS = re.compile(r"aten::(\w*(_loss|cross_entropy)(_nd|2d|_with_logits)?|kl_div|log_softmax)$")


class Context:
    """Answers for host events, given as rows of the trace."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._is_op = events.category.isin("op")
        is_node = self._is_op & events.name.test(BACKWARD_NODE.match)
        self._nodes = Spans(events, is_node if is_node.any() else self._is_op & (events.forward_thread > 0))
        self._differentiable = events.differentiable

    def place(self, origins: Array, host_calls: Array) -> Array:
        """A replayed kernel belongs where it was captured, unless autograd replays it: then it belongs to that call."""
        replayed = np.where(origins == host_calls, NONE, host_calls)
        by_replay = (self._nodes.around(replayed) != NONE) | (self.compiled_function(replayed) != NONE)
        return np.where((origins == NONE) | by_replay, host_calls, origins)

    def phase(self, rows: Array) -> Coded[Phase | None]:
        in_model = (self._modules.around(rows) != NONE) | self.with_gradients(rows)
        choices = [
            rows == NONE,
            self.backward_node(rows) != NONE,
            updates_weights(self._events, rows, self._nodes, in_model),
        ]
        return Coded(np.select(choices, [3, 1, 2], 0), [*PHASES, None])

    def backward_node(self, rows: Array) -> Array:
        return self._nodes.around(rows)

    def compiled_function(self, rows: Array) -> Array:
        return Spans(self._events, self._events.name.isin("CompiledFunction")).around(rows)

    def with_gradients(self, rows: Array) -> Array:
        """Whether gradients were enabled. Inside a backward node, whether they were enabled anew."""
        if not len(self._nodes.rows):
            return np.zeros(len(rows), bool)
        return self._starts_after(self._differentiating.around(rows), self._nodes.around(rows))

    def in_training_call(self, rows: Array) -> Array:
        """Whether the outermost module around each event does anything with gradients."""
        models = self._modules.outermost()
        return take(models.holding(self._differentiating.rows), models.around(rows), False)

    def labels(self, rows: Array) -> Coded[tuple[str, ...]]:
        """The labels around each event, from the outermost in."""
        events = self._events
        is_label = events.category.isin("label", "region") & ~events.name.test(_TORCHS_OWN_LABEL.match)
        spans = Spans(events, is_label)
        label = spans.around(rows)
        # The GPU's backward pass has a thread of its own, and runs while the labelled thread waits.
        waiting = indices((label == NONE) & (self._nodes.around(rows) != NONE))
        threads = take(events.thread, self.forward_of(self._nodes.around(rows[waiting])))
        if len(spans.rows):
            threads[threads == NONE] = events.thread[spans.rows[np.argmax(events.duration_ns[spans.rows])]]
        label[waiting] = spans.at(events.start_ns[rows[waiting]], threads)
        return _paths(events.name, spans, label)

    def module(self, rows: Array) -> tuple[Coded[str | None], Coded[str | None]]:
        """Its path and its class."""
        events, module = self._events, self.owner(self._modules, rows)
        if events.category.isin("module").any():
            return events.name.take(module, None), events.attributes.take(module, None).map(_class_of_mark)
        frames = _paths(events.name, self._modules, module)
        return (
            frames.map(lambda path: ".".join(name.removeprefix(_MODULE_FRAME) for name in path) or None),
            frames.map(lambda path: path[-1].removeprefix(_MODULE_FRAME).rpartition("_")[0] if path else None),
        )

    def model(self, rows: Array) -> Coded[str | None]:
        """The outermost module, if it is a whole model: `record` names those by their class."""
        events = self._events
        outermost = self.owner(Spans(events, events.category.isin("module")).outermost(), rows)
        return apply(
            lambda name, kind: name if name and name.partition("#")[0] == kind else None,
            events.name.take(outermost, None),
            events.attributes.take(outermost, None).map(_class_of_mark),
        ).distinct()

    def construct(self, rows: Array, host_calls: Array) -> Coded[Construct | None]:
        events = self._events
        compiled = Spans(events, events.name.test(_COMPILED.match))
        casts = Spans(events, events.name.isin("aten::to", "aten::_to_copy", "aten::type_as"))
        cast = casts.around(rows)
        choices = [
            (compiled.around(rows) != NONE) | (compiled.around(host_calls) != NONE),
            self.owner(Spans(events, events.name.test(_LOSS.match)), rows) != NONE,
            events.name.take(self._nodes.around(rows), "").test(lambda name: name.endswith("AccumulateGrad")),
            Spans(events, events.name.test(_AUTOCASTS.match)).around(self.forward_or_self(cast)) != NONE,
            cast != NONE,
        ]
        return Coded(np.select(choices, range(len(CONSTRUCTS)), len(CONSTRUCTS)), [*CONSTRUCTS, None])

    def forward_or_self(self, rows: Array) -> Array:
        found, node = rows.copy(), self._nodes.around(rows)
        forward = self.forward_of(node[in_backward := indices(node != NONE)])
        found[in_backward[forward != NONE]] = forward[forward != NONE]
        return found

    def owner(self, spans: Spans, rows: Array) -> Array:
        """The span around each event. A backward launch belongs to the span whose forward it differentiates."""
        span = spans.around(rows)
        if len(spans.rows):
            node = self._nodes.around(rows)
            differentiating = indices((node != NONE) & ~self._starts_after(span, node))
            span[differentiating] = spans.around(self.forward_of(node[differentiating]))
        return span

    @cached_property
    def _differentiating(self) -> Spans:
        return Spans(self._events, self._differentiable)

    @cached_property
    def _modules(self) -> Spans:
        events = self._events
        frames = events.category.isin("python") & events.name.test(lambda name: name.startswith(_MODULE_FRAME))
        return Spans(events, marked if (marked := events.category.isin("module")).any() else frames)

    def _starts_after(self, rows: Array, others: Array) -> Array:
        later: Array = (rows != NONE) & (take(self._events.start_ns, rows) >= take(self._events.start_ns, others))
        return later

    def forward_of(self, nodes: Array) -> Array:
        return self._forwards.of(nodes) if len(nodes) else nodes

    @cached_property
    def _forwards(self) -> ForwardOperators:
        return ForwardOperators(self._events, indices(self._differentiable), self._nodes)


def _class_of_mark(text: str | None) -> str | None:
    return str(name) if (name := from_attributes(text).get("class")) else None


def _paths(names: Coded[str], spans: Spans, innermost: Array) -> Coded[tuple[str, ...]]:
    """The names around each span. Each distinct path is built once, from the path one level up."""
    if not len(spans.rows):
        return Coded.full(len(innermost), ())
    parent, path_of = np.full((2, len(names)), NONE, np.int32)
    parent[spans.rows] = spans.parents
    paths: list[tuple[str, ...]] = []
    levels: list[range] = []
    for rows in spans.levels():
        above = take(path_of, parent[rows])
        groups = Groups.of(above, names[rows])
        path_of[rows] = len(paths) + groups.ids
        levels.append(range(len(paths), len(paths) + len(groups)))
        starts = (paths[each] if each != NONE else () for each in above[groups.first].tolist())
        paths += [(*start, name) for start, name in zip(starts, names[rows[groups.first]].tolist(), strict=True)]
    deepest_first = np.fromiter(chain.from_iterable(reversed(levels)), np.int64)
    ordered = Coded(np.argsort(deepest_first), [paths[each] for each in deepest_first])
    return ordered.take(take(path_of, innermost), ())
