"""CUDA graph replays have no operators of their own: their kernels are matched to the launches seen at capture."""

import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from torchflops.analysis.devices.kernels import classify
from torchflops.analysis.formulas import reasons
from torchflops.analysis.formulas.registry import UNMODELLED, Formulas
from torchflops.analysis.join.alignment import Launch, aligned
from torchflops.analysis.join.engines import batches, engine_labels
from torchflops.columns import NONE, Array, Coded, Groups, apply, take
from torchflops.markers import TRITON
from torchflops.trace.captures import SIZE_LABEL, capture_periods
from torchflops.trace.events import Events, from_attributes
from torchflops.trace.spans import Spans

KERNEL_LAUNCH = re.compile(r"(cuda|cu|hip)(Ext)?(Module)?Launch(Cooperative)?Kernel")
GRAPH_LAUNCH = re.compile(r"(cuda|cu|hip)GraphLaunch")
_SURELY_PADDING = 8  # tokens: engines capture at least every eighth batch size
_TELLING_SHARE = 0.1
_GRID = re.compile(r"\[(\d{1,10})")
_ROWS = re.compile(r"\[(?:\[\d*\],)?\[(\d+),\d+\]")


@dataclass(frozen=True, eq=False)
class Capture:
    graph: str | None
    """Under `record`, which graph object this was."""
    start_ns: int
    rows: Array
    launches: list[Launch]
    branches: bool
    tokens: int | None
    """By the engine's label, or else by the rows of most of its products."""

    @cached_property
    def work(self) -> int:
        return hash(tuple(each.work for each in self.launches))


def captured_launches(events: Events, silent: Array) -> dict[int, Array]:
    """For the event that begins each capture: the launches without a kernel, on any thread, until its end."""
    if not len(silent):
        return {}
    begins, ends = capture_periods(events)
    silent = silent[np.argsort(events.start_ns[silent])]
    bounds = (np.searchsorted(events.start_ns[silent], each) for each in (events.start_ns[begins], ends))
    return {
        begin: silent[first:last] for begin, first, last in zip(begins.tolist(), *bounds, strict=True) if last > first
    }


def describe_captures(
    events: Events, captured: dict[int, Array], owning: Spans, innermost: Spans, formulas: Formulas
) -> list[Capture]:
    if not captured:
        return []
    begins, rows = np.array(list(captured)), np.concatenate(list(captured.values()))
    waits = np.sort(events.start_ns[events.name.test(lambda name: "StreamWaitEvent" in name)])
    graphs = events.name.take(Spans(events, events.category.isin("capture")).around(begins), None)
    labels = events.name.take(Spans(events, events.name.test(SIZE_LABEL.match)).around(begins), "")
    owners = owning.around(rows)
    operators = np.where(owners == NONE, innermost.around(rows), owners)
    names, dims = events.name.take(operators, ""), events.input_dims.take(operators, None)
    formula = names.take(np.where(owners == NONE, NONE, np.arange(len(rows))), "").map(formulas.get)
    counts_as = formula.map(lambda each: each.category if each and each is not UNMODELLED else None)
    # Scalars, such as a layer's number, tell two calls apart only where they can change a count.
    scalars = (
        np.where(owners == NONE, NONE, take(each.codes, operators)) for each in (events.input_values, events.attributes)
    )
    work = Groups.of(names, dims, events.input_types.take(operators, None), *scalars).ids
    kernels = apply(_kernel_name, events.attributes[rows], names)
    launches = list(map(Launch, *(each.tolist() for each in (operators, names, counts_as, kernels, work))))
    heights = dims.map(lambda text: int(found[1]) if text and (found := _ROWS.match(text)) else 0).array(np.int64)
    heights *= counts_as.isin("matmul")
    captures, ends = [], np.cumsum([len(each) for each in captured.values()]).tolist()
    for (begin, own), end, graph, label in zip(captured.items(), ends, graphs.tolist(), labels.tolist(), strict=True):
        part, period = slice(end - len(own), end), events.start_ns[[begin, own[-1]]]
        commonest = Counter(filter(None, heights[part].tolist())).most_common(1)
        tokens = int(found[1]) if (found := SIZE_LABEL.match(label)) else commonest[0][0] if commonest else None
        captures.append(
            Capture(graph, period[0], own, launches[part], bool(np.ptp(np.searchsorted(waits, period))), tokens)
        )
    return captures


def _kernel_name(of_launch: str | None, op: str) -> str | None:
    return from_attributes(of_launch).get("kernel") or (op.removeprefix(TRITON) if op.startswith(TRITON) else None)


def match_replays(
    events: Events, kernels: Array, replays: Array, captures: list[Capture]
) -> tuple[Array, Coded[str | None]]:
    """For each replayed kernel: the captured launch that it stands for, or why there is none."""
    origins, failures = np.full(len(kernels), NONE), np.zeros(len(kernels), np.int32)
    explanations = (None, reasons.GRAPH_ELSEWHERE, reasons.GRAPH_UNMATCHED)
    # A graph's copies and fills can run as kernels that nobody launched.
    launched = events.name[kernels].test(lambda name: classify(name).category != "copies")
    groups = Groups.of(replays)
    calls = replays[groups.first]
    graphs = events.name.take(Spans(events, events.category.isin("replay")).around(calls), None).tolist()
    tokens = batches(events, calls).map(lambda batch: batch and batch.tokens).tolist()
    steps, members_of = engine_labels(events).around(calls).tolist(), groups.rows()
    blocks = events.grid[kernels].map(lambda grid: int(found[1]) if (found := _GRID.match(grid or "")) else 0)
    blocks_of, latest = blocks.array(np.int64), dict[int, Capture]()

    @cache
    def fitting(names: bytes, streams: bytes, graph: str | None, earlier: int) -> dict[Capture, list[int]]:
        traits = [classify(events.name.values[code]) for code in np.frombuffer(names, events.name.codes.dtype)]
        on_streams = zip(np.frombuffer(streams, events.stream.dtype), traits, strict=True)
        lanes = {lane for lane, each in on_streams if each.role == "math"}
        seen = [each for each in captures[:earlier] if each.graph == graph]
        # Parallel branches run in any order.
        orderly = [each for each in (seen[-1:] if graph else seen) if not (each.branches and len(lanes) > 1)]
        fits = {each: found for each in orderly if (found := aligned(traits, each.launches)) is not None}
        return {each: found for each, found in fits.items() if len(found) == len(each.launches)} or fits

    starts = np.array([each.start_ns for each in captures], np.int64)
    captured_before = np.searchsorted(starts, events.start_ns[calls])
    failures[launched & (captured_before == 0)[groups.ids]] = 1
    in_order = np.argsort(events.start_ns[calls])
    for index in in_order[captured_before[in_order] > 0].tolist():
        members, graph = members_of[index][launched[members_of[index]]], graphs[index]
        members = members[np.argsort(events.start_ns[kernels[members]], kind="stable")]
        rows, earlier = kernels[members], int(captured_before[index])
        fits = fitting(events.name.codes[rows].tobytes(), events.stream[rows].tobytes(), graph, earlier)
        candidates = _of_the_steps_size(list(fits), None if graph else tokens[index], blocks_of[members])
        if chosen := _in_order(candidates, captures, latest.get(steps[index]), bool(tokens[index])):
            origins[members], latest[steps[index]] = take(chosen.rows, np.array(fits[chosen], np.int64)), chosen
            failures[members] = 2 * (origins[members] == NONE)
        else:
            failures[members] = 2 if any(each.graph == graph for each in captures[:earlier]) else 1
    return origins, Coded(failures, explanations)


def _of_the_steps_size(fitting: list[Capture], tokens: int | None, blocks: Array) -> list[Capture]:
    """An engine pads a step's tokens to the next size that it captured. None fit if that one may be missing."""
    if not (tokens and (sizes := sorted({each.tokens for each in fitting if each.tokens}))):
        return fitting
    if (at := bisect_left(sizes, tokens)) == len(sizes):
        return []
    is_next_rung = at > 1 and sizes[at] - sizes[at - 1] <= 2 * (sizes[at - 1] - sizes[at - 2])
    # Many kernels run a block for each token, which shows padding to a data-parallel rank's larger batch.
    votes = {size: int((blocks == size).sum()) for size in sizes[at:]}
    is_outvoted = not votes[sizes[at]] and max(votes.values()) >= max(2, _TELLING_SHARE * len(blocks))
    if is_outvoted or not (is_next_rung or sizes[at] < tokens + _SURELY_PADDING):
        return []
    return [each for each in fitting if each.tokens == sizes[at]]


def _in_order(
    fitting: list[Capture], captures: list[Capture], previous: Capture | None, in_step: bool
) -> Capture | None:
    """A step replays a model's pieces as they were captured. Otherwise all that fit must do the same work."""
    if fitting and in_step:
        later = captures[captures.index(previous) + 1 :] if previous else captures
        following = next((each for each in later if each.tokens == fitting[0].tokens), None)
        if following and following in fitting and (previous or _are_pieces(following, captures)):
            return following
    return fitting[0 if in_step else -1] if len({each.work for each in fitting}) == 1 else None


def _are_pieces(first: Capture, captures: list[Capture]) -> bool:
    """Two of one size might be whole graphs of two models."""
    return sum(each.tokens == first.tokens for each in captures) > 2
