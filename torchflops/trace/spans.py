"""Finds which span of the host's timeline encloses an event, for all events at once."""

from functools import cached_property
from itertools import pairwise

import numpy as np

from torchflops.columns import NONE, Array, Groups, indices, take
from torchflops.trace.events import Events

_ROWS_AT_A_TIME = 2**16


class Spans:
    """Some of a trace's events, as nested intervals. Every answer is a row of the trace, or NONE.

    Spans nest within a thread, unless `any_thread` lays all threads on one line.
    """

    def __init__(self, events: Events, rows: Array, *, any_thread: bool = False) -> None:
        rows = indices(rows) if rows.dtype == bool else rows
        self._events, self._any_thread = events, any_thread
        start, thread = events.start_ns[rows], self._threads(rows)
        if not (np.all(start[1:] > start[:-1]) and np.all(thread == thread[:1])):
            order = np.lexsort((events.external_id[rows], -events.duration_ns[rows], start, thread))
            rows, start, thread = rows[order], start[order], thread[order]
        self.rows: Array = rows
        self._start, self._end, self._thread = start, start + events.duration_ns[rows], thread

    @staticmethod
    def over(events: Events, among: Array, rows: Array) -> "Spans":
        """Only those that last over the middle of one of `rows`, which may be few of millions."""
        rows = rows[rows != NONE]
        middles = np.append(np.sort(events.start_ns[rows] + events.duration_ns[rows] // 2), np.iinfo(np.int64).max)
        kept = among.copy()
        for first in range(0, len(events), _ROWS_AT_A_TIME):
            piece = slice(first, first + _ROWS_AT_A_TIME)
            start = events.start_ns[piece]
            kept[piece] &= middles[np.searchsorted(middles, start)] <= start + events.duration_ns[piece]
        return Spans(events, kept)

    def _threads(self, rows: Array) -> Array:
        threads: Array = np.zeros(len(rows), np.int64) if self._any_thread else self._events.thread[rows]
        return threads

    @cached_property
    def _parent(self) -> Array:
        """The nearest earlier span that ends no sooner. Going on to its own candidate doubles the stride."""
        parent = np.arange(len(self.rows)) - 1
        parent[1:][self._thread[1:] != self._thread[:-1]] = NONE
        return self._climb(parent, self._end, parent)

    def _climb(self, found: Array, end: Array, parent: Array) -> Array:
        unsettled = indices(found != NONE)
        while len(unsettled := unsettled[self._end[found[unsettled]] < end[unsettled]]):
            found[unsettled] = parent[found[unsettled]]
            unsettled = unsettled[found[unsettled] != NONE]
        return found

    @property
    def parents(self) -> Array:
        """The span around each of `rows`."""
        return take(self.rows, self._parent)

    def levels(self) -> list[Array]:
        """`rows` by their depth, the outermost first."""
        depth, above = (self._parent != NONE).astype(np.int64), self._parent
        while (above != NONE).any():  # each round doubles the stride
            depth, above = depth + take(depth, above, 0), take(above, above)
        return [self.rows[each] for each in Groups.of(depth).rows()]

    def outermost(self) -> "Spans":
        return Spans(self._events, self.rows[self._parent == NONE], any_thread=self._any_thread)

    def holding(self, rows: Array) -> Array:
        """Marks, among all events, every span around any of these."""
        held, spans = np.zeros(len(self._events), bool), self._innermost(rows)
        while len(spans := spans[spans != NONE]):
            held[self.rows[spans]] = True
            spans = self._parent[spans]
            spans = spans[~take(held, take(self.rows, spans), True)]
        return held

    def holding_none_of(self, rows: Array) -> Array:
        """The spans with none of these events inside."""
        empty: Array = self.rows[~self.holding(rows)[self.rows]]
        return empty

    def around(self, rows: Array) -> Array:
        """The innermost span that holds each event; a span holds itself."""
        return take(self.rows, self._innermost(rows))

    def at(self, times: Array, threads: Array) -> Array:
        return take(self.rows, self._search(times, times, threads))

    def _innermost(self, rows: Array) -> Array:
        found = np.full(len(rows), NONE)
        if not len(self.rows):
            return found
        given = indices(rows != NONE)
        rows = rows[given]
        start, length = self._events.start_ns[rows], self._events.duration_ns[rows]
        # Runtime calls are timed by another clock than operators, so their middle is the safest point.
        margin = np.where(self._events.category[rows].isin("runtime"), length // 2, 0)
        found[given] = self._search(start + margin, start + length - margin, self._threads(rows))
        return found

    def _search(self, start: Array, end: Array, thread: Array) -> Array:
        found = np.full(len(start), NONE)
        bounds = [0, *(indices(self._thread[1:] != self._thread[:-1]) + 1), len(self.rows)]
        order = np.argsort(thread, kind="stable")
        threads = thread[order]
        for first, last in pairwise(bounds) if len(self.rows) else ():
            own = self._thread[first]
            asked = order[np.searchsorted(threads, own) : np.searchsorted(threads, own, "right")]
            begun = np.searchsorted(self._start[first:last], start[asked], "right")
            found[asked] = np.where(begun > 0, first + begun - 1, NONE)
        return self._climb(found, end, self._parent)
