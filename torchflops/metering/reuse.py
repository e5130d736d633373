"""Stops watching products while steps repeat, and gives their calls from the last step that was watched.

That is safe for a product whose sizes follow from what is still watched: one that a plain layer or a compiled graph
makes. A change that shows before its work runs, such as another call, has the products watched again in time. One that
shows only afterwards spoils its step. What shows nowhere is found by watching a step now and then.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from torchflops.metering.calls import Call
from torchflops.metering.log import Entry, Log, Note, Segment
from torchflops.metering.precedent import Precedent, go_alike, model_products, name_of

CHANGED = "the model's work changed in the middle of the step, while its count was being reused"
RECOUNT_EVERY = 47  # a prime, so as not to keep in step with the program's own periods
_FIRST_PATIENCE, _MOST_PATIENCE, _WARM_UP = 8, 2**15, 3
_WORTH_NS_A_CALL = 4_000_000  # in a slower step, watching every call costs under 1%
_GRADIENTS = {"aten::addmm": "aten::mm", "aten::_convolution": "aten::convolution_backward"}
_PRODUCT_NODES = ("Mm", "Addmm", "Convolution", "ScaledMm")


class Reuse:
    def __init__(self, rest: Callable[[Collection[str]], None], on_stale: Callable[[int], None]) -> None:
        """`rest` stops watching these operators and no others. `on_stale` is told how many steps may be wrong."""
        self._rest, self._on_stale = rest, on_stale
        self.expected: dict[int, tuple[list[Note], Segment | None]] = {}
        """The precedent's, while its products are not watched."""
        self.wants_scrutiny = False
        """Whether the next step may become the precedent."""
        self._last: Log | None = None
        self._precedent: Precedent | None = None
        self._never, self._only_when_steady = set[str](), set[str]()
        self._graphs: dict[tuple[int, ...], object] = {}
        self._steps = self._rested = 0
        self._alike = self._steady = 0
        """How many steps in a row went the same way, and how many of those had the same sizes too."""
        self._patience, self._is_proven = _FIRST_PATIENCE, False

    def never_for(self, entries: Iterable[Entry]) -> None:
        names = set(map(name_of, entries))
        self._never |= names | {_GRADIENTS[each] for each in names & _GRADIENTS.keys()}

    def before_unexpected(self, segment: Segment, log: Log) -> None:
        if not (self._precedent and self._precedent.foresees(log, segment)):
            self.wake(log)

    def before_backward(self, roots: Collection[Any], log: Log) -> None:
        """A product that the forward pass made unseen is in the graph. It is walked if its size is new."""
        if not (self.expected or log.scrutiny):
            return
        with torch._C.DisableTorchFunction():
            nodes = [node for root in roots if (node := root.grad_fn if isinstance(root, torch.Tensor) else root.node)]
        size = (segment := len(log.segments) - 1), *[node._sequence_nr() - log.first_node for node in nodes]
        if size not in self._graphs:
            self._graphs = dict(list(self._graphs.items())[-256:]) | {size: _products_under(nodes)}
        log.differentiated[segment] = self._graphs[size]
        if self.expected and self._precedent and self._precedent.log.differentiated.get(segment) != self._graphs[size]:
            self._spoil(log)
            self.wake(log)

    def wake(self, log: Log) -> None:
        """Between two segments."""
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
            if log.spoiled or self._rested + 1 >= RECOUNT_EVERY or not may_rest:
                self.expected, self.wants_scrutiny = {}, True
                self._rest(())
            return
        self._check_recount(log)
        self._compare(self._last, log)
        self._last = log
        if log.scrutiny:
            products = {at: log.products[at] for at in model_products(log)}
            self.never_for(each for at, each in products.items() if at in log.scrutiny.unexplained)
            fixed = (each for at, each in products.items() if at not in log.scrutiny.layers)
            self._only_when_steady = set(map(name_of, fixed))
        operators = self._reusable(log, host_ns, 0)
        if operators and log.scrutiny and may_rest:
            self._precedent, self._is_proven = Precedent(log, operators), True
            self.expected = self._precedent.expected
            self._rest(self._precedent.operators)
        self.wants_scrutiny = not self.expected and bool(operators or self._reusable(log, host_ns, 1))

    def _reusable(self, log: Log, host_ns: int, steps_ahead: int) -> set[str]:
        is_familiar = self._is_proven and self._precedent and go_alike(self._precedent.log, log)
        needed = (1 if is_familiar else self._patience) - steps_ahead
        if log.spoiled or self._alike < needed or not log.trains:  # only autograd tells of products that nobody watches
            return set()
        left_out = self._never | (self._only_when_steady if self._steady < max(needed, 1) else set())
        names = [name for name in map(name_of, log.products) if name not in left_out]
        return set(names) if host_ns < _WORTH_NS_A_CALL * len(names) else set()

    def _compare(self, last: Log | None, log: Log) -> None:
        if last and last.segments == log.segments and last.notes != log.notes:  # it depends on more than its input
            self._grow_patience(self._steps > _WARM_UP)
        if last and not log.spoiled and go_alike(last, log):
            self._alike += 1
            is_steady = (last.segments, last.notes, last.products) == (log.segments, log.notes, log.products)
            self._steady = self._steady + 1 if is_steady else 0
        else:
            self._alike, self._steady, self._graphs = 0, 0, {}

    def _check_recount(self, log: Log) -> None:
        rested, self._rested, precedent = self._rested, 0, self._precedent
        if not (rested and precedent and precedent.would_stand_for(log)):
            return
        if (reused := precedent.products_for(log)) is not None:
            seen = [each for at in model_products(log) if name_of(each := log.products[at]) in precedent.operators]
            if _amounts(seen) != _amounts(reused):
                self._never.update(precedent.operators)
                self._on_stale(rested)

    def _complete(self, log: Log) -> None:
        assert self._precedent
        if not self._precedent.complete(log):
            self._spoil(log)

    def _spoil(self, log: Log) -> None:
        self._grow_patience(not log.spoiled)
        log.spoiled, self._last = CHANGED, None

    def _grow_patience(self, wanted: bool) -> None:
        if wanted:
            self._patience, self._is_proven = min(8 * self._patience, _MOST_PATIENCE), False


def _amounts(entries: list[Entry]) -> list[object]:
    return [(isinstance(call, Call) and call.work.flops, segment, role) for call, segment, role, _ in entries]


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
