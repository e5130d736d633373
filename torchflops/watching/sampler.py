"""Samples on a thread of its own, so that a call which hangs in the driver does not hold up the command's signals."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from torchflops.watching.gauge import Gauge
from torchflops.watching.pipes import SHORTEST_S
from torchflops.watching.summary import sample_row
from torchflops.watching.tally import Tally

Listener = Callable[[list[dict[str, Any]]], None]
TICK_S = 0.2
"""However rarely rows are wanted: a rate needs the clock that went with the activity."""
_CLOCK_S, _PATIENCE_S = 0.025, 5


class Sampler:
    """Inside its block, each listener gets a row for each GPU every `interval_s`."""

    def __init__(self, gauges: list[Gauge], interval_s: float, listeners: Sequence[Listener]) -> None:
        self.notes: list[str] = []
        self._gauges, self._interval_s, self._listeners = gauges, interval_s, list(listeners)
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> None:
        for gauge in self._gauges:
            gauge.start()
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(_PATIENCE_S)
        if self._thread.is_alive():
            self.notes.append("Sampling hung, so the figures end before the run did")

    def _run(self) -> None:
        try:
            due, is_last = time.monotonic() + self._interval_s, False
            while not is_last:
                is_last = self._wait_for_tick()
                for gauge in self._gauges:
                    gauge.sample()
                if (late := time.monotonic() + TICK_S / 2 - due) >= 0 or is_last:
                    due += self._interval_s * (1 + math.floor(late / self._interval_s))
                    self._publish()
            for gauge in self._gauges:
                gauge.finish()
        except Exception as error:
            self.notes.append(
                f"Sampling failed, so the figures end before the run did ({type(error).__name__}: {error})"
            )

    def _wait_for_tick(self) -> bool:
        """Whether it is the last."""
        began = time.monotonic()
        time.sleep(_CLOCK_S)
        while time.monotonic() < began + (SHORTEST_S if self._stop.is_set() else TICK_S - _CLOCK_S / 2):
            for gauge in self._gauges:
                gauge.read_clock()
            time.sleep(_CLOCK_S)
        return self._stop.is_set()

    def _publish(self) -> None:
        rows = list(map(sample_row, self._gauges))
        for gauge in self._gauges:
            gauge.recent = Tally()
        for listener in self._listeners[:]:
            try:
                listener(rows)
            except OSError as error:
                self._listeners.remove(listener)
                self.notes.append(f"The samples were not written to the end ({error.strerror or error})")
