"""Each step's time and work."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

import numpy as np

from torchflops.analysis.formulas.work import BASES, Basis
from torchflops.analysis.join.steps import StepSpans
from torchflops.analysis.join.tables import Launches, Phase
from torchflops.columns import NONE, Array, Groups, take
from torchflops.trace.events import Events
from torchflops.trace.metadata import Metadata

# Untimed steps that are this much slower than the recorded ones were still warming up.
_STILL_WARMING = 1.1
_SAME_WORK = 1.02
# A step cannot take much less time than its own arithmetic; if it did, it was another step.
_IMPOSSIBLE = 0.5


@dataclass(frozen=True)
class Step:
    number: int
    step_ns: int
    unprofiled_ns: float | None
    launches: int
    flops: int
    recomputed_flops: int
    basis: Basis
    duration_ns: int
    busy_ns: float
    math_ns: int
    unknown_ns: int
    lost_kernels: int
    phase_ns: dict[Phase, int]


def step_intervals(events: Events, spans: StepSpans, launches: Launches) -> dict[int, tuple[int, int]]:
    """A step starts at its host span or when earlier GPU work ends, and ends when its span and its GPU work have."""
    on_gpu = launches[launches.on_gpu].select("host_call", "start_ns", "duration_ns")
    launched = take(events.start_ns, on_gpu.host_call, np.iinfo(np.int64).min)
    # Without its launch, a kernel was asked for before the trace began, unless it ran after ones that were not.
    known_start = on_gpu.start_ns[on_gpu.host_call != NONE].min(initial=np.iinfo(np.int64).max)
    launched = np.where((on_gpu.host_call == NONE) & (on_gpu.start_ns > known_start), on_gpu.start_ns, launched)
    order = np.argsort(launched, kind="stable")
    finished = np.maximum.accumulate((on_gpu.start_ns + on_gpu.duration_ns)[order])

    def work_ends(times: Array) -> Array:
        return np.maximum(times, take(finished, np.searchsorted(launched[order], times) - 1, np.iinfo(np.int64).min))

    intervals = zip(work_ends(spans.start).tolist(), work_ends(spans.end).tolist(), strict=True)
    return dict(zip(spans.number.tolist(), intervals, strict=True))


def measure_steps(
    metadata: Metadata, launches: Launches, intervals: dict[int, tuple[int, int]], lost_in: Counter[int | None]
) -> list[Step]:
    """`launches` are those of the device that the steps are judged on. `lost_in` has each step's lost kernels."""
    groups = Groups.of(launches.step)
    names = ("launches", "flops", "recomputed_flops", "duration_ns", "busy_ns", "math_ns", "unknown_ns")
    sums = {name: groups.sum(launches.columns[name]).tolist() for name in names}
    phases = {
        each: groups.sum(launches.duration_ns * launches.phase.isin(each)).tolist()
        for each in launches.phase.values
        if each
    }
    basis = groups.max(launches.basis.map(BASES.index).array(np.int8))
    numbers = launches.step[groups.first].tolist()
    times = {number: end - start for number, (start, end) in intervals.items()}
    unprofiled = _unprofiled_times(metadata, times, dict(zip(numbers, sums["flops"], strict=True)))
    devices = max(len(Groups.of(launches.device_index)), 1)
    steps = [
        Step(
            number=number,
            step_ns=times[number],
            unprofiled_ns=time
            if (time := unprofiled.get(number, 0)) > _IMPOSSIBLE * sums["math_ns"][i] / devices
            else None,
            basis=BASES[basis[i]],
            lost_kernels=lost_in[number],
            phase_ns={phase: each[i] for phase, each in phases.items()},
            **{name: values[i] for name, values in sums.items()},
        )
        for i, number in enumerate(numbers)
        if number is not None
    ]
    return sorted(steps, key=lambda step: step.number)


def _unprofiled_times(metadata: Metadata, times: dict[int, int], flops: dict[int | None, int]) -> dict[int, float]:
    """For each recorded step, the median time of skipped steps that did the same work, warm-up left out."""
    timed = [each for each in metadata.steps if each.unprofiled_ns]
    found = {}
    for work in {each.work for each in timed}:
        same = [each.unprofiled_ns or 0 for each in timed if each.work == work]
        recorded = [each.step for each in metadata.steps if each.work == work and each.step in flops]
        typical = median(same[len(same) // 3 :])
        alike = recorded and max(map(flops.__getitem__, recorded)) <= _SAME_WORK * min(map(flops.__getitem__, recorded))
        if alike and typical <= _STILL_WARMING * median(times[step] for step in recorded):
            found.update(dict.fromkeys(recorded, typical))
    return found
