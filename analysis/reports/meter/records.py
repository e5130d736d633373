"""The summary of a metered run. docs/meter-report.md says how each part is found."""

from typing import Literal, TypedDict

from torchflops.analysis.metrics.meter.rates import Rates
from torchflops.analysis.metrics.meter.stragglers import Straggler


class Span(TypedDict):
    run: int
    first_step: int
    last_step: int


class StageRecord(Rates):
    stage: str | None
    uncounted: dict[str, int]
    """The number of steps that have no FLOP count, for each reason."""
    unrated: dict[str, int]
    """The same for those that have a count and no MFU."""
    uncounted_steps_us: float


class RunRecord(Span, Rates):
    """The rates are those of the stage that is judged."""

    stage: str | None
    began: str
    ranks: int
    world_size: int
    missing_ranks: list[int]
    usual_tflops: float | None


class Stretch(Span):
    kind: Literal["warm-up", "slow"]
    steps: int
    began: str
    time_us: float
    tflops: float
    mfu_pct: float | None
    usual_tflops: float
    usual_pct: float
    lost_us: float
    slow_ranks: str | None


class Stalls(TypedDict):
    count: int
    every: int | None
    """Steps from one to the next, if most recur so."""
    lost_us: float
    worst_run: int
    worst_step: int
    worst_us: float


class SlowRank(Span, Straggler):
    throughout: bool
    """Or else in one slow stretch."""


class MeterSummary(TypedDict):
    source: Literal["meter"]
    complete: bool
    time_us: float
    stages: list[StageRecord]
    runs: list[RunRecord]
    slow_stretches: list[Stretch]
    warm_ups: list[Stretch]
    stalls: Stalls | None
    slow_ranks: list[SlowRank]
    notes: list[str]
