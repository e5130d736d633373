"""Sums of one GPU's samples, which take the same room however long the run."""

from collections import defaultdict
from dataclasses import dataclass

_IDLE_BELOW_PCT = 1
_NEARLY_ALL = 0.98


@dataclass(frozen=True)
class Sample:
    seconds: float
    work: dict[str, float]
    """Activity and rates, which are zero while the GPU idles. What is not known is left out, here and in `state`."""
    state: dict[str, float]
    """Clock and power."""
    memory_bytes: int | None
    throttle: list[str] | None


class Means:
    def __init__(self) -> None:
        self._sums, self._seconds = defaultdict[str, float](float), defaultdict[str, float](float)

    def add(self, values: dict[str, float], seconds: float) -> None:
        for name, value in values.items():
            self._sums[name] += value * seconds
            self._seconds[name] += seconds

    def over(self, seconds: float) -> dict[str, float]:
        """Of those that were read for at least this long."""
        return {name: self._sums[name] / read for name, read in self._seconds.items() if read >= seconds}


class Tally:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.peak_memory_bytes: int | None = None
        self.throttle: set[str] | None = None
        self._whole, self._active = Means(), Means()

    def add(self, sample: Sample) -> None:
        self.seconds += sample.seconds
        self._whole.add(sample.work | sample.state, sample.seconds)
        if (active_pct := sample.work.get("active_pct", 0)) >= _IDLE_BELOW_PCT:
            share = active_pct / 100
            work = {name: value / share for name, value in sample.work.items()}
            # Copies use the memory while no kernel runs, so its traffic cannot always be laid on the active time.
            if work.get("bandwidth_pct", 0) > 100:
                work = {name: value for name, value in work.items() if name not in ("bandwidth_pct", "gbs")}
            self._active.add(work | sample.state, sample.seconds * share)
        if sample.memory_bytes is not None:
            self.peak_memory_bytes = max(self.peak_memory_bytes or 0, sample.memory_bytes)
        if sample.throttle is not None:
            self.throttle = {*(self.throttle or ()), *sample.throttle}

    def whole(self) -> dict[str, float]:
        """Means over all the time. One with a hole would be a guess, and is left out."""
        return self._whole.over(_NEARLY_ALL * self.seconds)

    def while_active(self) -> dict[str, float]:
        """Means over the time in which a kernel ran, as far as it was read."""
        return self._active.over(0)
