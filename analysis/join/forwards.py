"""Finds the forward operator that made a backward node: the last with the node's sequence number on its thread."""

from collections import Counter

import numpy as np

from torchflops.columns import NONE, Array, Groups, take
from torchflops.trace.events import Events
from torchflops.trace.spans import Spans

_FEW_THREADS = 8


class ForwardOperators:
    def __init__(self, events: Events, differentiable: Array, nodes: Spans) -> None:
        self._events = events
        # By sequence number, and then by time.
        self._all = differentiable[
            np.lexsort((-differentiable, events.start_ns[differentiable], events.sequence[differentiable]))
        ]
        self._on_thread = {
            int(events.thread[self._all[rows[0]]]): self._all[rows]
            for rows in Groups.of(events.thread[self._all]).rows()
        }
        self._sequences = {thread: events.sequence[rows] for thread, rows in self._on_thread.items()}
        # Autograd's own threads run forward operators only to repeat a checkpoint.
        self._program_threads = set(events.thread[self._all[nodes.around(self._all) == NONE]].tolist())

    def of(self, nodes: Array) -> Array:
        """A node names its forward thread by torch's own number: take the thread with most of its sequence numbers."""
        forward, events = np.full(len(nodes), NONE), self._events
        latest = self._latest_anywhere(nodes) if len(self._on_thread) > _FEW_THREADS else None
        for asked in Groups.of(events.forward_thread[nodes]).rows():
            own = self._program_threads.intersection(events.thread[nodes[asked]].tolist())
            others = self._on_thread if latest is None else _most_common(take(events.thread, latest[asked]))
            found = (self._last_on(thread, nodes[asked]) for thread in dict.fromkeys([*sorted(own), *others]))
            forward[asked] = max(found, key=lambda rows: int((rows != NONE).sum()), default=NONE)
        return forward

    def _last_on(self, thread: int, nodes: Array) -> Array:
        events = self._events
        last = take(
            self._on_thread[thread], np.searchsorted(self._sequences[thread], events.sequence[nodes], "right") - 1
        )
        fits = (take(events.sequence, last) == events.sequence[nodes]) & (
            take(events.start_ns, last) < events.start_ns[nodes]
        )
        return np.where(fits, last, NONE)

    def _latest_anywhere(self, nodes: Array) -> Array:
        """The operator with each node's sequence number that last preceded it. Its thread is worth trying."""
        both = np.concatenate([self._all, nodes])
        order = np.lexsort((self._events.start_ns[both], self._events.sequence[both]))
        latest = np.empty(len(both), np.int64)
        latest[order] = np.maximum.accumulate(np.where(order < len(self._all), order, NONE))
        return take(self._all, latest[len(self._all) :])


def _most_common(threads: Array) -> list[int]:
    return [thread for thread, _ in Counter(threads[threads != NONE].tolist()).most_common(_FEW_THREADS)]
