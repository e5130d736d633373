"""CUDA graph replays have no operators of their own: their kernels are matched to the launches seen at capture."""

import re
from dataclasses import dataclass

import numpy as np

from torchflops.analysis.devices.kernels import classify
from torchflops.analysis.formulas import reasons
from torchflops.analysis.formulas.registry import Formulas
from torchflops.columns import NONE, Array, Coded, Groups, indices, take
from torchflops.trace.events import Events
from torchflops.trace.spans import Spans

KERNEL_LAUNCH = re.compile(r"(cuda|cu|hip)(Ext)?(Module)?Launch(Cooperative)?Kernel")
GRAPH_LAUNCH = re.compile(r"(cuda|cu|hip)GraphLaunch")
_DESCRIPTION = ("name", "input_dims", "input_types", "input_values", "attributes")


@dataclass(frozen=True)
class Capture:
    graph: str | None
    """Under `record`, which graph object this was."""
    start_ns: int
    launches: Array
    operators: Array
    """For each launch, the owning operator around it, or else the innermost."""
    owned: Array
    branches: bool


def _runtime_calls(events: Events, part_of_name: str) -> Array:
    rows = indices(events.category.isin("runtime") & events.name.test(lambda name: part_of_name in name))
    in_order: Array = rows[np.argsort(events.start_ns[rows])]
    return in_order


def captured_launches(events: Events, silent: Array) -> dict[int, Array]:
    """For the event that begins each capture: the launches without a kernel, on any thread, until its end."""
    if not len(silent):
        return {}
    begins = _runtime_calls(events, "StreamBeginCapture")
    ends = np.append(events.start_ns[_runtime_calls(events, "StreamEndCapture")], np.iinfo(np.int64).max)
    silent, starts = silent[np.argsort(events.start_ns[silent])], events.start_ns[begins]
    bounds = (np.searchsorted(events.start_ns[silent], each) for each in (starts, ends[np.searchsorted(ends, starts)]))
    return {
        begin: silent[first:last] for begin, first, last in zip(begins.tolist(), *bounds, strict=True) if last > first
    }


def describe_captures(events: Events, captured: dict[int, Array], owning: Spans, innermost: Spans) -> list[Capture]:
    if not captured:
        return []
    waits = events.start_ns[_runtime_calls(events, "StreamWaitEvent")]
    graphs = events.name.take(Spans(events, events.category.isin("capture")).around(np.array(list(captured))), None)
    captures = []
    for graph, (begin, launches) in zip(graphs.tolist(), captured.items(), strict=True):
        owners, period = owning.around(launches), events.start_ns[[begin, launches[-1]]]
        operators = np.where(owners == NONE, innermost.around(launches), owners)
        branches = bool(np.ptp(np.searchsorted(waits, period)))
        captures.append(Capture(graph, period[0], launches, operators, owners != NONE, branches))
    return captures


def match_replays(
    events: Events, kernels: Array, replays: Array, captures: list[Capture], formulas: Formulas
) -> tuple[Array, Coded[str | None]]:
    """For each replayed kernel: the captured launch that it stands for, or why there is none."""
    origins, failures = np.full(len(kernels), NONE), np.zeros(len(kernels), np.int32)
    explanations = (None, reasons.GRAPH_ELSEWHERE, reasons.GRAPH_UNMATCHED)
    # A graph's copies and fills can run as kernels that nobody launched.
    launched = events.name[kernels].test(lambda name: classify(name).category != "copies")
    groups = Groups.of(replays)
    graphs = events.name.take(Spans(events, events.category.isin("replay")).around(replays[groups.first]), None)
    verdicts: dict[tuple[int, bytes], bool] = {}
    for graph, members in zip(graphs.tolist(), groups.rows(), strict=True):
        start = events.start_ns[replays[members[0]]]
        members = members[launched[members]]
        members = members[np.argsort(events.start_ns[kernels[members]], kind="stable")]
        replayed = events.select("name", "stream")[kernels[members]]
        seen = [each for each in captures if each.start_ns < start and each.graph == graph]
        fitting = []
        for capture in seen[-1:] if graph else seen:
            key = capture.start_ns, replayed.name.codes.tobytes() + replayed.stream.tobytes()
            if key not in verdicts:
                verdicts[key] = _fits(events, replayed, capture, formulas)
            if verdicts[key]:
                fitting.append(capture)
        if fitting and all(_same_work(events, each, fitting[-1]) for each in fitting[:-1]):
            origins[members] = fitting[-1].launches
        else:
            failures[members] = 2 if any(graph or len(each.launches) == len(members) for each in seen) else 1
    return origins, Coded(failures, explanations)


def _fits(events: Events, replayed: Events, capture: Capture, formulas: Formulas) -> bool:
    """Kernel by kernel, the replay must look like what the captured operators would run."""
    if len(replayed) != len(capture.launches):
        return False
    kernels = replayed.name.map(classify)
    is_math = kernels.test(lambda kernel: kernel.role == "math")
    if capture.branches and len(set(replayed.stream[is_math].tolist())) > 1:
        return False  # parallel branches run in any order
    calls = Groups.of(capture.operators)
    has_arithmetic = calls.max(kernels.test(lambda kernel: kernel.role != "helper"))[calls.ids]
    operators = events.name.take(capture.operators, "").tolist()
    for kernel, op, owned, covered in zip(kernels.tolist(), operators, capture.owned, has_arithmetic, strict=True):
        formula = formulas.get(op)
        if op.startswith("triton_") or (kernel.name.startswith("triton_") and op.startswith("aten::")):
            fits = op == kernel.name
        elif owned and formula:
            fits = covered and (
                kernel.role != "math" or (kernel.category == "attention") == (formula.category == "attention")
            )
        else:
            fits = kernel.role != "math" or not op.startswith("aten::")
        if not fits:
            return False
    return True


def _same_work(events: Events, one: Capture, other: Capture) -> bool:
    columns = (events.columns[name].codes for name in _DESCRIPTION)
    return all(np.array_equal(take(codes, one.operators), take(codes, other.operators)) for codes in columns)
