"""Times steps by events in the GPU's queue, and hands each on once the GPU has got to its end."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchflops.capture.data.readings import Reading
from torchflops.capture.steps.series import Stamp
from torchflops.metering.count import Count


class Ended(NamedTuple):
    step: int
    work: Count
    spans: Sequence[Stamp]
    """The start and the end of each stretch of its time."""
    own_spans: Sequence[Stamp] | None
    """The same, until its first backward pass."""
    tokens: int | Reading | None
    unix_time: float

    @property
    def known_tokens(self) -> int | None:
        if not isinstance(self.tokens, Reading):
            return self.tokens
        return sum(read["tokens"]) if (read := self.tokens.integers()) else None


def time_ns(spans: Sequence[Stamp]) -> int | None:
    parts = list(map(Stamp.until, spans[::2], spans[1::2]))
    return None if None in parts else sum(filter(None, parts))


class Clock:
    def __init__(self, on_finished: Callable[[Ended], None]) -> None:
        self._on_finished, self._pending = on_finished, deque[Ended]()
        self.restart()

    def restart(self, at: Stamp | None = None) -> None:
        self._spans: list[Stamp] = [at or Stamp.now()]
        self._backward: Stamp | None = None

    def on_gpu_work(self) -> None:
        """A step that began before CUDA did is timed by the host until now."""
        if not self._spans[-1].event and (now := Stamp.now()).event:
            self._spans += now, now

    def on_backward(self) -> None:
        self._backward = self._backward or Stamp.now()

    def end(
        self, step: int, count: Count, tokens: int | Reading | None, at: Stamp, pauses: Sequence[Stamp] = ()
    ) -> None:
        spans = sorted([*self._spans, *pauses], key=lambda each: each.host_ns) if pauses else self._spans
        own = self._backward and [*(each for each in spans if each.host_ns < self._backward.host_ns), self._backward]
        self.add(step, count, tokens, [*spans, at], own if own and len(own) % 2 == 0 else None)
        self.restart(at)

    def add(
        self,
        step: int,
        count: Count,
        tokens: int | Reading | None,
        spans: Sequence[Stamp],
        own_spans: Sequence[Stamp] | None = None,
    ) -> None:
        self._pending.append(Ended(step, count, spans, own_spans, tokens, time.time()))

    def collect(self) -> None:
        while self._pending and self._pending[0].spans[-1].is_reached():
            self._on_finished(self._pending.popleft())

    def wait(self, seconds: float) -> None:
        """Without synchronising: a GPU that is stuck in a collective must not hold the program up for long."""
        deadline = time.monotonic() + seconds
        self.collect()
        while self._pending and time.monotonic() < deadline:
            time.sleep(0.001)
            self.collect()
