"""What each recorded step takes without the profiler, from the steps that `record` timed around its window."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from torchflops.columns import Array
from torchflops.trace.metadata import StepTiming

_NEAREST_IN_TIME, _NEAREST_IN_LOAD = 40, 16
_ENOUGH_OF_ONE_LOAD = 5
_REACH = 0.75  # beyond the timed steps, as a share of their range
_STILL_WARMING = 1.1
_STALLED = 1.2  # of the median
_BY_CHANCE, _FEWEST_FOR_A_STALL = 2, 8  # so many stalls may not recur, each in no fewer steps than this
_SAME_WORK = 1.02
_IMPOSSIBLE = 0.8  # of a step's own kernel time, which the profiler stretches a little


class Recorded(NamedTuple):
    number: int
    timing: StepTiming
    step_ns: int
    flops: int
    least_ns: float
    """What its work alone takes."""


def unprofiled_times(timings: list[StepTiming], recorded: list[Recorded]) -> dict[int, float]:
    kinds = defaultdict[tuple[str, bool], list[Recorded]](list)
    for step in recorded:
        if step.timing.step or step.timing.evaluation:  # a program's first step is like no other
            kinds[step.timing.work, step.timing.evaluation].append(step)
    found: dict[int, float] = {}
    for kind, steps in kinds.items():
        timed = [each for each in timings if each.unprofiled_ns and (each.work, each.evaluation) == kind]
        before = [each for each in timed if each.step < steps[0].timing.step]
        sides = [before[len(before) // 3 :], timed[len(before) :]]
        # The profiler only slows a step. But its pauses fill a data loader's queue, which both sides would show.
        slowdowns = [_slowdown(steps, side) for side in sides]
        if not sides[1] or any(0 < each <= _STILL_WARMING for each in slowdowns):
            sides = [side for side, each in zip(sides, slowdowns, strict=True) if each <= _STILL_WARMING]
        found |= _estimates(steps, [each for side in sides for each in side])
    return found


def _slowdown(steps: list[Recorded], timed: list[StepTiming]) -> float:
    """Of these timed steps against the recorded ones, or 0 if they say nothing of those.

    Stalls are left out, since a few recorded steps seldom hold one.
    """
    times = dict(_estimates(steps, timed, with_stalls=False))
    return sum(times.values()) / max(sum(each.step_ns for each in steps if each.number in times), 1)


def _estimates(steps: list[Recorded], timed: list[StepTiming], with_stalls: bool = True) -> Iterator[tuple[int, float]]:
    if not timed:
        return
    number, load, time = np.array([(each.step, each.load, each.unprofiled_ns) for each in timed], float).T
    flops_by_load = defaultdict[int, list[int]](list)
    for step in steps:
        flops_by_load[step.timing.load].append(step.flops)
    # Work that the load does not show: a cache inside the model grows steadily, and masks and experts vary at random.
    grows = {size: len(all_) > 2 and all(a < b for a, b in pairwise(all_)) for size, all_ in flops_by_load.items()}
    varies = {size: max(all_) > _SAME_WORK * min(all_) for size, all_ in flops_by_load.items()}
    for step in steps:
        own = step.timing
        order = np.lexsort((abs(number - own.step), abs(load - own.load)))
        same = order[load[order] == own.load][:_NEAREST_IN_TIME]
        if len(same) < min(_ENOUGH_OF_ONE_LOAD, len(timed)):
            estimate = _on_a_line(load[order[:_NEAREST_IN_LOAD]], time[order[:_NEAREST_IN_LOAD]], own.load)
        elif grows[own.load]:
            estimate = _on_a_line(number[same], time[same], own.step)
        else:
            estimate = (with_stalls and _pace_with_stalls(time[load == own.load])) or median(time[same].tolist())
        if estimate > _IMPOSSIBLE * step.least_ns:
            yield step.number, min(max(estimate, step.least_ns), step.step_ns) if varies[own.load] else estimate


def _pace_with_stalls(times: Array) -> float | None:
    """The mean, if stalls recur in both halves of the steps and set the pace, as those of a starved data loader do."""
    if len(times) < _FEWEST_FOR_A_STALL:
        return None
    usual = times.clip(max=np.sort(times)[-1 - min(_BY_CHANCE, len(times) // _FEWEST_FOR_A_STALL)])
    stalled = min(half.mean() for half in np.array_split(usual, 2)) > _STALLED * median(times.tolist())
    return float(usual.mean()) if stalled else None


def _on_a_line(x: Array, y: Array, at: float) -> float:
    """Theil and Sen's line, which ignores outliers. 0 far from the points."""
    if not x.min() - _REACH * np.ptp(x) <= at <= x.max() + _REACH * np.ptp(x):
        return 0
    run, rise = x[:, None] - x, y[:, None] - y
    slope = max(median((rise[run > 0] / run[run > 0]).tolist()), 0) if np.ptp(x) else 0
    return float(median((y + slope * (at - x)).tolist()))
