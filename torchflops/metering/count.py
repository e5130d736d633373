"""Sums of calls."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torchflops.analysis.formulas.work import BASES, Basis, Work
from torchflops.analysis.metrics.stages import NO_SIGNS, Signs, has_one_query, is_batched
from torchflops.capture.data.readings import Reading
from torchflops.metering.calls import CPU, Call


class Count(NamedTuple):
    """Steps that make the same calls share one, so it is never changed."""

    flops: Counter[int]
    """By device."""
    uncounted: Counter[Call]
    basis: Basis = "exact"
    signs: Signs = NO_SIGNS
    unread: tuple[tuple[Call, Reading | None], ...] = ()
    spoiled: str | None = None
    tokens: int | None = None

    def with_calls(self, calls: Iterable[tuple[Call, Work, int]]) -> "Count":
        flops, uncounted, bases = self.flops.copy(), self.uncounted.copy(), {self.basis}
        trains, total, attention, single_query, fused, _ = self.signs
        for call, work, times in calls:
            bases.add(work.basis)
            flops[call.device] += (own := times * (work.flops - work.recomputed_flops))
            total += own
            if work.basis == "unknown":
                uncounted[call] += times
            elif work.category == "attention" or is_batched(work):
                attention, single_query = attention + own, single_query + own * has_one_query(work)
                fused |= work.category == "attention"
        signs = Signs(trains, total, attention, single_query, fused, None)
        return self._replace(flops=flops, uncounted=uncounted, basis=max(bases, key=BASES.index), signs=signs)

    def with_readings(self, at_last: bool = True) -> "Count":
        """A call whose reading has not arrived waits, or at last takes its upper bound."""
        if not self.unread:
            return self
        values = [(call, reading, reading.integers() if reading else {}) for call, reading in self.unread]
        waiting = tuple((call, reading) for call, reading, data in values if data is None and not at_last)
        arrived = ((call, call.work_with(data or {}), 1) for call, _, data in values if data is not None or at_last)
        return self.with_calls(arrived)._replace(unread=waiting)

    def plus(self, other: "Count") -> "Count":
        if self is NOTHING or other is NOTHING:
            return other if self is NOTHING else self
        flops, mine, theirs = self.flops.copy(), self.signs, other.signs
        flops.update(other.flops)
        return Count(
            flops,
            self.uncounted + other.uncounted,
            max(self.basis, other.basis, key=BASES.index),
            Signs(
                mine.trains or theirs.trains,
                mine.flops + theirs.flops,
                mine.attention_flops + theirs.attention_flops,
                mine.single_query_flops + theirs.single_query_flops,
                mine.fused_attention or theirs.fused_attention,
                None,
            ),
            self.unread + other.unread,
            self.spoiled or other.spoiled,
            (self.tokens or 0) + (other.tokens or 0) or None,
        )

    @property
    def gpus(self) -> set[int]:
        return self.flops.keys() - {CPU}


NOTHING = Count(Counter(), Counter())
