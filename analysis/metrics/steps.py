"""Each step's time and work."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import dropwhile
from statistics import median
from typing import NamedTuple

import numpy as np

from torchflops.analysis.formulas.work import BASES, Basis, Stage
from torchflops.analysis.join.engines import Batch
from torchflops.analysis.join.steps import StepSpans
from torchflops.analysis.join.tables import Launches, Phase
from torchflops.analysis.metrics.pace import Recorded, unprofiled_times
from torchflops.analysis.metrics.stages import Signs, has_one_query, is_batched, stages
from torchflops.columns import NONE, Array, Coded, Groups, take
from torchflops.trace.events import Events
from torchflops.trace.metadata import StepTiming

_SUMMED = (
    *("launches", "flops", "model_flops", "recomputed_flops", "duration_ns", "busy_ns", "math_ns", "unknown_ns"),
    *("bounded_ns", "ideal_ns", "rated_ns", "stall_ns", "bytes", "bytes_ns"),
)
_UNUSUAL = 1.5  # of the median busy time
_CPU_NOISE = 0.4  # a CPU's products may take this little of their best profiled time


@dataclass(frozen=True)
class Step:
    number: int
    end_ns: int
    step_ns: int
    stage: Stage | None
    tokens: int | None
    launches: int
    flops: int
    model_flops: int
    recomputed_flops: int
    basis: Basis
    duration_ns: int
    busy_ns: float
    computing_ns: float
    """Busy, but not waiting in a collective."""
    math_ns: int
    unknown_ns: int
    bounded_ns: int
    ideal_ns: float
    rated_ns: int
    stall_ns: int
    bytes: float
    bytes_ns: int
    lost_kernels: int
    phase_ns: dict[Phase, int]
    unprofiled_ns: float | None = None
    is_apart: bool = False
    """An evaluation between training steps, whose number is not the program's own."""


class Interval(NamedTuple):
    start: int
    end: int
    own_ns: int
    """Less the evaluations inside it."""


def step_intervals(events: Events, spans: StepSpans, launches: Launches) -> dict[int, Interval]:
    """A step starts at its host span or when earlier GPU work ends, and ends when its span and its GPU work have."""
    on_gpu = launches.select("host_call", "start_ns", "duration_ns")[launches.on_gpu]
    launched = take(events.start_ns, on_gpu.host_call, np.iinfo(np.int64).min)
    # Without its launch, a kernel was asked for before the trace began, unless it ran after ones that were not.
    known_start = on_gpu.start_ns[on_gpu.host_call != NONE].min(initial=np.iinfo(np.int64).max)
    launched = np.where((on_gpu.host_call == NONE) & (on_gpu.start_ns > known_start), on_gpu.start_ns, launched)
    order = np.argsort(launched, kind="stable")
    finished = np.maximum.accumulate((on_gpu.start_ns + on_gpu.duration_ns)[order])

    def work_ends(times: Array) -> Array:
        return np.maximum(times, take(finished, np.searchsorted(launched[order], times) - 1, np.iinfo(np.int64).min))

    starts, ends = work_ends(spans.start), work_ends(spans.end)
    own, is_apart = ends - starts, spans.evaluation != NONE
    for start, length in zip(spans.start[is_apart], own[is_apart], strict=True):
        own -= length * (~is_apart & (spans.start <= start) & (start < spans.end))
    return dict(zip(spans.number.tolist(), map(Interval, starts.tolist(), ends.tolist(), own.tolist()), strict=True))


def measure_steps(launches: Launches, intervals: dict[int, Interval], lost_in: Counter[int | None]) -> list[Step]:
    """`launches` are those of the device that the steps are judged on. `lost_in` has each step's lost kernels."""
    groups = Groups.of(launches.step)
    numbers = launches.step[groups.first].tolist()
    sums = {name: groups.sum(launches.columns[name]).tolist() for name in _SUMMED}
    sums["computing_ns"] = groups.sum(launches.busy_ns * ~launches.category.isin("collectives")).tolist()
    phases = {
        each: groups.sum(launches.duration_ns * launches.phase.isin(each)).tolist()
        for each in launches.phase.values
        if each
    }
    batches = launches.batch.take(groups.max(np.where(launches.batch.test(bool), np.arange(len(launches)), NONE)), None)
    basis, signs = groups.max(launches.basis.map(BASES.index).array(np.int8)), _signs(launches, groups, batches)
    in_order = sorted((intervals[number].end, i, number) for i, number in enumerate(numbers) if number is not None)
    return [
        Step(
            number=number,
            end_ns=end,
            step_ns=intervals[number].own_ns,
            stage=stage,
            tokens=batch.tokens if (batch := batches.at(i)) else None,
            basis=BASES[basis[i]],
            lost_kernels=lost_in[number],
            phase_ns={phase: each[i] for phase, each in phases.items()},
            **{name: values[i] for name, values in sums.items()},
        )
        for (end, i, number), stage in zip(in_order, stages([signs[i] for _, i, _ in in_order]), strict=True)
    ]


def _signs(launches: Launches, steps: Groups, batches: Coded[Batch | None]) -> list[Signs]:
    flops = launches.flops.astype(float)
    fused = launches.category.isin("attention") & launches.has_flops
    columns = (
        steps.max(launches.phase.isin("backward", "optimizer")),
        steps.sum(flops),
        steps.sum(flops * (fused | launches.work.test(is_batched))),
        steps.sum(flops * launches.work.test(has_one_query)),
        steps.max(fused | ~launches.math_attention.isin(None)),
        batches.map(lambda batch: batch and batch.stage),
    )
    return list(map(Signs, *(each.tolist() for each in columns)))


def with_unprofiled_times(steps: list[Step], spans: StepSpans, timings: list[StepTiming], gpus: int) -> list[Step]:
    known = {(each.step, each.evaluation): each for each in timings}
    keys = {
        number: (number, False) if evaluation == NONE else (evaluation, True)
        for number, evaluation in zip(spans.number.tolist(), spans.evaluation.tolist(), strict=True)
    }
    ns_per_flop = min((step.math_ns / step.flops for step in steps if step.flops), default=0)
    recorded = [
        Recorded(
            step.number,
            timing,
            step.step_ns,
            step.flops,
            step.computing_ns / gpus if gpus else _CPU_NOISE * ns_per_flop * step.flops,
        )
        for step in steps
        if (timing := known.get(keys[step.number]))
    ]
    times = unprofiled_times(sorted(timings, key=lambda each: each.step), recorded)
    return [replace(step, unprofiled_ns=times.get(step.number), is_apart=keys[step.number][1]) for step in steps]


def unprofiled_wall_ns(steps: list[Step], busy_ns: float, devices: int) -> int | None:
    """The time of all the work at the program's own pace. Start-up counts only for as long as it kept a device busy."""
    if not (steady := list(dropwhile(lambda step: not step.unprofiled_ns, steps))):
        return None
    start_up_ns = (busy_ns - sum(step.busy_ns for step in steady)) / devices
    return round(start_up_ns + sum(step.unprofiled_ns or step.step_ns for step in steady))


def unusual_steps(steps: list[Step]) -> list[int]:
    """Those that kept the device far busier than their stage's median, as by tuning or waiting for a late rank."""
    stages = {step.stage for step in steps}
    usual = {stage: median(step.busy_ns for step in steps if step.stage == stage) for stage in stages}
    return [step.number for step in steps if step.busy_ns > _UNUSUAL * usual[step.stage]]
