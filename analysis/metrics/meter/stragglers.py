"""Which ranks hold a job up."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt
from typing import Literal, TypedDict

import numpy as np

from torchflops.columns import Floats, Rows, indices

_SLOWER = 1.1
_MORE_WORK = 1.03
_OF_THE_STEP = 0.02
_FEWEST_STEPS = 5
_MOST_STEPS = 20_000
Clock = Literal["own_us", "step_us"]
Cause = Literal["slower", "more work", "more work and slower", "unknown"]


class Straggler(TypedDict):
    """Medians, over the steps, of the rank against the median of the others."""

    rank: int
    cause: Cause
    judged_by: Clock
    time_ratio: float
    work_ratio: float | None
    excess_us: float


@dataclass(frozen=True)
class SideBySide:
    """A row for each rank and a column for each of the job's steps."""

    ranks: list[int]
    own_us: Floats
    step_us: Floats
    work: Floats

    def stragglers(self, steps: Rows) -> list[Straggler]:
        """Ranks in lockstep have the same `step_us`, so that names a rank only where they do not wait for it."""
        steps = steps[:: 1 + len(steps) // _MOST_STEPS | 1]  # an odd stride, for steps that alternate
        found = [*self._slow_by("step_us", steps), *self._slow_by("own_us", steps)]
        return sorted({each["rank"]: each for each in found}.values(), key=lambda each: -each["excess_us"])

    def _slow_by(self, column: Clock, steps: Rows) -> Iterator[Straggler]:
        times = getattr(self, column)
        steps = steps[(times[:, steps] > 0).all(axis=0)]
        if len(steps) < _FEWEST_STEPS:
            return
        times, work = times[:, steps], self.work[:, steps]
        others = _median_of_others(times)
        ratios = np.log(times / others)
        typical, excess_us = np.median(ratios, axis=1), np.median(times - others, axis=1)
        scatter = np.median(np.abs(ratios - typical[:, None]), axis=1)
        # Five standard errors of a median, and more where few steps leave the error itself unsure.
        chance = (5 + 40 / len(steps)) * 1.86 * np.maximum(scatter, np.median(scatter)) / sqrt(len(steps))
        matters = excess_us > _OF_THE_STEP * np.median(self.step_us[:, steps])
        work = work[:, (work > 0).all(axis=0)]
        shares = np.median(work / _median_of_others(work), axis=1) if work.size else None
        for row in indices(matters & (typical > np.maximum(np.log(_SLOWER), chance))):
            ratio, share = float(np.exp(typical[row])), None if shares is None else float(shares[row])
            yield {
                "rank": self.ranks[row],
                "cause": _cause(ratio, share),
                "judged_by": column,
                "time_ratio": ratio,
                "work_ratio": share,
                "excess_us": float(excess_us[row]),
            }


def _cause(time_ratio: float, work_ratio: float | None) -> Cause:
    if work_ratio is None:
        return "unknown"
    if work_ratio < _MORE_WORK:
        return "slower"
    return "more work and slower" if time_ratio / work_ratio > _SLOWER else "more work"


def _median_of_others(values: Floats) -> Floats:
    """For each rank and step."""
    ordered, others = np.sort(values, axis=0), len(values) - 1
    low, high = (
        np.where(values > ordered[at], ordered[at], ordered[at + 1]) for at in ((others - 1) // 2, others // 2)
    )
    return (low + high) / 2
