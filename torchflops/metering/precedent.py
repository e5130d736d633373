"""A watched step, whose products stand for those of later steps that go the same way."""

from collections.abc import Collection
from itertools import zip_longest
from operator import itemgetter

from torchflops.metering.attention import GRADIENTS, Gradients
from torchflops.metering.calls import Call
from torchflops.metering.log import Entry, Log, Note, Segment
from torchflops.metering.model_work import is_update, updating_segments

_module_of = itemgetter(0)


class Precedent:
    def __init__(self, log: Log, operators: Collection[str]) -> None:
        self._gradients = gradients if (gradients := Gradients(log)).are_paired else None
        self.log, self.operators = log, {*operators, *[GRADIENTS] * bool(self._gradients)}
        kept = [at for at in model_products(log) if name_of(log.products[at]) in operators]
        self.products = [log.products[at] for at in kept]
        self.expected = dict(enumerate(zip_longest(log.notes, log.segments[1:]), 1))
        """At each position, the last segment's notes and the next segment."""
        layers = log.scrutiny.layers if log.scrutiny else {}
        self._layers = [layers[at] for at in kept] if layers.keys() >= {*kept} else None
        """If all are linear layers' products, which grow with their layer's input."""

    def foresees(self, log: Log, following: Segment | None = None) -> bool:
        """Whether the log's last segment went as the precedent's did, and the following one will."""
        notes, segment = self.expected[len(log.segments)]
        if self._layers is None:
            return notes == log.notes[-1] and following in (None, segment)
        return modules_in(notes) == modules_in(log.notes[-1]) and (
            not following or bool(segment and segment.outline == following.outline)
        )

    def would_stand_for(self, log: Log) -> bool:
        return go_alike(self.log, log) and (self._layers is not None or self.log.segments == log.segments)

    def complete(self, log: Log) -> bool:
        """Adds the calls that were not watched. False if they cannot be told."""
        if not self.foresees(log) or (products := self.products_for(log)) is None:
            return False
        log.products += products
        return not self._gradients or self._gradients.add_to(log)

    def products_for(self, log: Log) -> list[Entry] | None:
        """Of the segments that have run. None if they cannot be told."""
        ran, notes = len(log.segments), self.log.notes
        if log.notes == notes[:ran]:
            return self.products if ran == len(notes) else [each for each in self.products if each[1] < ran]
        if self._layers is None or _batched_products(log, ran) != _batched_products(self.log, ran):
            return None
        scaled: dict[tuple[object, object, object], Call] = {}
        found: list[Entry] = []
        for (call, segment, role, node), (place, at) in zip(self.products, self._layers, strict=True):
            if segment < ran:
                key = call, size, before = call, log.notes[place][at][1], notes[place][at][1]
                if key not in scaled:
                    if not (isinstance(call, Call) and isinstance(size, int) and isinstance(before, int)):
                        return None
                    scaled[key] = call.scaled(size, before)
                found.append((scaled[key], segment, role, node))
        return found


def _batched_products(log: Log, segments: int) -> int:
    """For an input of another size, a linear layer may make one of these instead."""
    return sum(each[1] < segments and name_of(each) == "aten::bmm" for each in log.others)


def go_alike(one: Log, other: Log) -> bool:
    return (
        len(one.segments) == len(other.segments)
        and all(a.outline == b.outline for a, b in zip(one.segments, other.segments, strict=True))
        and all(modules_in(a) == modules_in(b) for a, b in zip(one.notes, other.notes, strict=True))
    )


def modules_in(notes: list[Note]) -> list[int]:
    return list(map(_module_of, notes))


def name_of(entry: Entry) -> str:
    return entry[0].name if isinstance(entry[0], Call) else ""


def model_products(log: Log) -> list[int]:
    """The positions of all but the optimizer's."""
    updating = updating_segments(log.segments)
    return [at for at, each in enumerate(log.products) if not is_update(each, updating)]
