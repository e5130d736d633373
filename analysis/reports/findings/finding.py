"""What a rule is given, and what it gives."""

from dataclasses import dataclass

from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.join.waits import Waits
from torchflops.analysis.reports.formatting import flop_rate, time
from torchflops.columns import Array

_MOSTLY_STALLED = 1 / 3  # by an estimate that errs low


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    evidence: str
    change: str
    saving_ns: float
    """Over the whole trace and all its GPUs."""
    rows: Ledger | Waits
    """Where in the program it is."""
    weights: Array | None = None
    """What each row is to blame for; by default its time."""


@dataclass(frozen=True)
class Circumstances:
    idle_ns: float | None
    """That of typical steps, where there are steps."""
    stalled_share: float | None
    profiled: bool
    """The idle time holds the profiler's overhead."""
    stretch: float
    """A typical step's time under the profiler, over its own."""
    devices: int
    steps: float
    """The typical steps that the work would fill, or 0."""
    hfu_pct: float | None
    is_benchmark: bool
    uses_cuda: bool
    uses_torch: bool
    reads_a_dataset: bool
    waits: Waits
    throttle: str | None
    sm_clock_mhz: float | None
    awaited_rank: int | None

    @property
    def is_stalled(self) -> bool:
        return (self.stalled_share or 0) >= _MOSTLY_STALLED

    def time(self, nanoseconds: float) -> str:
        """Evidence is for one GPU and one step, like the saving."""
        return time(nanoseconds / 1000 / self._parts)

    def count(self, number: float, one: str, many: str = "") -> str:
        each = float(number) / self._parts
        text = f"{each:,.0f}" if each >= 0.95 else f"on average {each:.1g}"
        return f"{text} {one if text == '1' else many or one + 's'}"

    @property
    def each_step(self) -> str:
        return " a step" * bool(self.steps)

    @property
    def _parts(self) -> float:
        return max(self.devices, 1) * (self.steps or 1)


def rate(rows: Ledger) -> str:
    return flop_rate(rows.flops.sum() / max(int(rows.math_ns.sum()), 1) / 1e3)


def took(rows: Ledger, run: Circumstances, what: str = "kernel") -> str:
    return f"{run.count(rows.launches.sum(), what)} took {run.time(rows.duration_ns.sum())}{run.each_step}"
