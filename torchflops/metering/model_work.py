"""Which of a log's calls are the model's work. analysis/join/model_work.py decides the same from a trace."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from torchflops.analysis.formulas.work import Gemm
from torchflops.analysis.join.recomputation import repeats_in
from torchflops.capture.data.readings import Reading
from torchflops.metering.calls import Call
from torchflops.metering.log import Entry, Graph, Log, Segment

_FORWARD = ("forward", "no gradients")
_TELLING = ("backward", "updated", "module")


class Read(NamedTuple):
    """A call whose count waits for a reading."""

    call: Call
    position: int
    site: int | None
    """Within a replay."""


class Work(NamedTuple):
    calls: Counter[Call]
    reads: list[Read]


class ModelWork:
    """One step's, without recomputation and without the optimizer's."""

    def __init__(self, forward: set[Call] | None = None, usual_side_work: set[Call | Graph] | None = None) -> None:
        """`forward` has the forward calls of the step so far. `usual_side_work` is the last training step's."""
        self.main, self.evaluation = Work(Counter(), []), Work(Counter(), [])
        self.forward, self.trains = forward or set(), False
        self.side_work: set[Call | Graph] = set()
        """It has no gradients and lies outside any model. In some steps only, it is an evaluation."""
        self._usual_side_work = usual_side_work

    def add(self, log: Log, replay: int | None = None) -> "ModelWork":
        """`replay` is the position of the graph whose capture the log is."""
        self.trains |= any(each.kind in ("backward", "updated") for each in log.segments)
        updating, evaluating = updating_segments(log.segments), _evaluating(log.segments)
        counted, reads = Counter(log.products), list[tuple[Entry, Read]]()
        for entry, read in self._replayed(log, replay):
            counted[entry] += 1
            reads += [(entry, read)] if read else []
        self.forward.update(call for call, _, role, _ in counted if role in _FORWARD and isinstance(call, Call))
        repeats = self._repeats(counted)

        def work_of(entry: Entry) -> Work | None:
            call, segment, role, _ = entry
            if is_update(entry, updating):
                return None
            if role == "no gradients" and log.segments[segment].kind in ("between", "updated"):
                usual = self._usual_side_work
                if segment and evaluating[segment - 1] and call not in (usual or ()):  # such as its metrics
                    return self.evaluation
                if self.trains:
                    self.side_work.add(call)
                    return self.main if usual or usual is None else None
            return self.evaluation if evaluating[segment] else self.main

        for entry, read in reads:
            if counted[entry] > repeats[entry] and (work := work_of(entry)):
                counted[entry] -= 1
                work.reads.append(read)
        for entry, times in counted.items():
            if times > repeats[entry] and isinstance(entry[0], Call) and (work := work_of(entry)):
                work.calls[entry[0]] += times - repeats[entry]
        return self

    def _replayed(self, log: Log, replay: int | None) -> Iterator[tuple[Entry, Read | None]]:
        """The other calls, with a graph's own in the place of its replay."""
        for position, entry in enumerate(log.others):
            call, segment, role, node = entry
            if isinstance(call, Call):
                yield entry, _read(call, log, position, replay)
            elif call.log.trains:
                self.add(call.log, position)
            else:
                for inner, (each, _, own_role, _) in enumerate(call.log.others + call.log.products):
                    if isinstance(each, Call):
                        place = segment, own_role if role in _FORWARD else role, node
                        yield (each, *place), _read(each, call.log, inner, position)

    def _repeats(self, counted: Counter[Entry]) -> Counter[Entry]:
        repeats = Counter[Entry]()
        in_node: defaultdict[tuple[int, bool], list[Entry]] = defaultdict(list)
        for entry, times in counted.items():
            call, _, role, node = entry
            is_product = isinstance(call, Call) and call.work.gemm
            if call in self.forward and (
                role == "again" or (role == "backward" and node is not None and not is_product)
            ):
                repeats[entry] = times
            elif node is not None and is_product:
                in_node[node, role in _FORWARD] += [entry] * times
        for (node, is_forward), backward in in_node.items():
            if not is_forward:
                forward = in_node.get((node, True), [])
                repeats.update(backward[at] for at in repeats_in(_products(forward), _products(backward)))
        return repeats


def _products(entries: list[Entry]) -> dict[int, tuple[Gemm, str | None]]:
    works = (call.work for call, *_ in entries if isinstance(call, Call))
    return {at: (work.gemm, work.layout) for at, work in enumerate(works) if work.gemm}


def _read(call: Call, log: Log, position: int, replay: int | None) -> Read | None:
    if not isinstance(reading := log.readings.get(position), Reading):
        return None
    return Read(call, position, None) if replay is None else Read(call, replay, reading.site)


def updating_segments(segments: list[Segment]) -> list[bool]:
    """The optimizer's step, and what lies between it and the backward pass. A compiled optimizer leaves no mark."""
    kinds: list[str | None] = [
        each.kind if each.kind in _TELLING and not each.evaluating else None for each in segments
    ]
    previous = accumulate(kinds, _latest)
    coming = list(accumulate([None, *reversed(kinds)], _latest))[-2::-1]
    return [
        each.kind != "module" and last != "module" and (following == "updated" or (following is None and bool(last)))
        for each, last, following in zip(segments, previous, coming, strict=True)
    ]


def is_update(entry: Entry, updating: list[bool]) -> bool:
    _, segment, role, _ = entry
    return role == "update" or (role == "no gradients" and updating[segment])


def _latest(earlier: str | None, kind: str | None) -> str | None:
    return kind or earlier


def _evaluating(segments: list[Segment]) -> list[bool]:
    found, following = [], False
    for each in reversed(segments):
        if each.evaluating is not None and each.kind != "between":
            following = each.evaluating
        found.append(following if each.evaluating is None else each.evaluating)
    return found[::-1]
