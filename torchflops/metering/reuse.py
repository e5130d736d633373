"""Stops watching products while steps repeat, and gives their calls from the last step that was watched.

That is safe for a product whose sizes follow from what is still watched: one that a plain layer or a compiled graph
makes. A change that shows before its work runs, such as a new input, has the products watched again in time. One that
shows only afterwards spoils its step. What shows nowhere is found by watching a step now and then.
"""

from collections import Counter
from collections.abc import Callable, Collection
from itertools import zip_longest
from typing import Any

import torch

from torchflops.metering.calls import Call
from torchflops.metering.log import Entry, Log, Segment
from torchflops.metering.model_work import updating_segments

CHANGED = "the model's work changed in the middle of the step, while its count was being reused"
RECOUNT_EVERY = 97  # a prime, so as not to keep in step with the program's own periods
_FIRST_PATIENCE, _MOST_PATIENCE, _WARM_UP = 8, 2**15, 3
_WORTH_NS_A_CALL = 2_500_000  # in a slower step, watching every call costs under 0.3%
_GRADIENTS = {"aten::addmm": "aten::mm", "aten::_convolution": "aten::convolution_backward"}
_PRODUCT_NODES = ("Mm", "Addmm", "Convolution", "ScaledMm")


class Reuse:
    def __init__(self, rest: Callable[[Collection[str]], None], on_stale: Callable[[int], None]) -> None:
        """`rest` stops watching these operators and no others. `on_stale` is told how many steps may be wrong."""
        self._rest, self._on_stale = rest, on_stale
        self._last: Log | None = None
        self._trusted: Log | None = None
        self._reused: list[Entry] = []
        self._operators, self._never = set[str](), set[str]()
        self._graphs: dict[tuple[int, ...], object] = {}
        self._steps = self._streak = self._rested = 0
        self._patience = _FIRST_PATIENCE
        self.expected: dict[int, tuple[list[object], Segment | None]] = {}
        """While products are not watched: at each position, the last segment's notes and the next segment."""

    @property
    def looks_closely(self) -> bool:
        """Whether the next step may be the one that is reused."""
        return not self.expected and (self._streak > 0 or self._rested > 0)

    def never_for(self, entries: list[Entry]) -> None:
        names = _names(entries)
        self._never |= names | {_GRADIENTS[each] for each in names & _GRADIENTS.keys()}

    def before_backward(self, roots: Collection[Any], log: Log) -> None:
        """A product that the forward pass made unseen is in the graph. It is walked if its size is new."""
        if not (self.expected or log.unexplained is not None):
            return
        with torch._C.DisableTorchFunction():
            nodes = [node for root in roots if (node := root.grad_fn if isinstance(root, torch.Tensor) else root.node)]
        size = (segment := len(log.segments) - 1), *[node._sequence_nr() - log.first_node for node in nodes]
        if size not in self._graphs:
            self._graphs = dict(list(self._graphs.items())[-256:]) | {size: _products_under(nodes)}
        log.differentiated[segment] = self._graphs[size]
        if self.expected and self._trusted and self._trusted.differentiated.get(segment) != self._graphs[size]:
            self._spoil(log)
            self.wake(log)

    def wake(self, log: Log) -> None:
        """Between two segments, or at the end of the step."""
        if self.expected:
            self._complete(log)
            self.expected, self._rested = {}, 0
            self._rest(())

    def after_step(self, log: Log, host_ns: int, may_rest: bool) -> None:
        """Completes the log, and decides whether the next step is watched."""
        self._steps += 1
        if self.expected:
            self._complete(log)
            self._rested += 1
            if log.spoiled or self._rested >= RECOUNT_EVERY or not may_rest:
                self.expected = {}
                self._rest(())
            return
        last, self._last = self._last, log
        self._check_recount(log)
        if not (last and last.segments == log.segments) or log.spoiled:
            self._streak, self._graphs = 0, {}
        elif last.notes != log.notes:
            self._streak, self._graphs = 0, {}
            self._grow_patience(self._steps > _WARM_UP)
        else:
            self._streak = self._streak + 1 if last.products == log.products else 0
        if log.unexplained is not None:
            self.never_for(_without_updates(log.unexplained, log))
            was_trusted = self._trusted and (self._trusted.segments, self._trusted.notes) == (log.segments, log.notes)
            if may_rest and self._streak >= (1 if was_trusted else self._patience):
                self._trust(log, host_ns)

    def _trust(self, log: Log, host_ns: int) -> None:
        operators = _names(log.products) - self._never
        reused = [each for each in _without_updates(log.products, log) if _name(each) in operators]
        if host_ns < _WORTH_NS_A_CALL * len(reused):
            self._trusted, self._operators, self._reused = log, operators, reused
            self.expected = dict(enumerate(zip_longest(log.notes, log.segments[1:]), 1))
            self._rest(operators)

    def _check_recount(self, log: Log) -> None:
        rested, self._rested, trusted = self._rested, 0, self._trusted
        if rested and trusted and (trusted.segments, trusted.notes) == (log.segments, log.notes):
            seen = [each for each in _without_updates(log.products, log) if _name(each) in self._operators]
            if [_amount(each) for each in seen] != [_amount(each) for each in self._reused]:
                self._never |= self._operators
                self._on_stale(rested)

    def _complete(self, log: Log) -> None:
        ran = len(log.segments)
        notes, following = self.expected[ran]
        if log.notes[-1] != notes:
            self._spoil(log)
        log.products += [each for each in self._reused if each[1] < ran] if following else self._reused

    def _spoil(self, log: Log) -> None:
        self._grow_patience(not log.spoiled)
        log.spoiled, self._streak = CHANGED, 0

    def _grow_patience(self, wanted: bool) -> None:
        if wanted:
            self._patience = min(8 * self._patience, _MOST_PATIENCE)
            self._trusted = self._trusted if self.expected else None


def _name(entry: Entry) -> str:
    return entry[0].name if isinstance(entry[0], Call) else ""


def _names(entries: list[Entry]) -> set[str]:
    return set(map(_name, entries))


def _amount(entry: Entry) -> object:
    return isinstance(entry[0], Call) and entry[0].work.flops, *entry[1:3]


def _without_updates(entries: list[Entry], log: Log) -> list[Entry]:
    updating = updating_segments(log.segments)
    return [each for each in entries if not (each[2] == "no gradients" and updating[each[1]])]


def _products_under(roots: list[Any]) -> dict[object, int]:
    """Each with the gradients that it computes."""
    found, seen, pending = Counter[object](), set(roots), list(roots)
    while pending:
        node = pending.pop()
        following = [each for each, _ in node.next_functions]
        if (name := node.name()).startswith(_PRODUCT_NODES):
            found[name, *(each is not None for each in following)] += 1
        pending += (new := {each for each in following if each is not None and each not in seen})
        seen |= new
    return dict(found)
