"""MFU and HFU of each step, over all ranks, against one reference peak."""

from collections import defaultdict
from math import inf
from statistics import median
from typing import Any, Literal, TypedDict

from torchflops.analysis.formulas.work import BASES, Basis, Stage
from torchflops.analysis.join.tables import Phase
from torchflops.analysis.metrics.clocks import median_of
from torchflops.analysis.metrics.digest import Process
from torchflops.analysis.metrics.mfu import BOUND_ABOVE_PEAK, ReferencePeak, percent_of_peak, too_much_uncounted
from torchflops.analysis.metrics.steps import Step

CONVENTION = "causal attention counts unmasked pairs only"
_SIZED_SHARE = 0.7  # of a step's time; with less, the bytes that are known say too little
Bound = Literal["at least", "at most", "roughly"]
"""The profiler's time makes an MFU too low, and an upper bound on FLOPs too high."""
_BOUNDS: dict[tuple[bool, bool], Bound] = {(True, False): "at least", (False, True): "at most", (True, True): "roughly"}


class StepRow(TypedDict):
    """The step view says what each of these means."""

    step: int
    stage: Stage | None
    launches: int
    flops: int | None
    model_flops: int | None
    flops_basis: Basis
    recomputed_flops: int
    duration_us: float
    forward_us: float
    backward_us: float
    optimizer_us: float
    uncounted_us: float
    busy_us: float
    idle_us: float | None
    step_us: float
    unprofiled_step_us: float | None
    overhead_pct: float | None
    tflops: float | None
    model_tflops: float | None
    mfu_pct: float | None
    hfu_pct: float | None
    devices: int
    mfu_peak_tflops: float | None
    mfu_withheld: str | None
    mfu_bound: Bound | None
    tokens: int | None
    tokens_per_second: float | None
    bandwidth_pct: float | None


class TypicalStep(TypedDict):
    """Medians over the steps of one stage: over those with an unprofiled time, if there are any."""

    stage: Stage | None
    count: int
    model_flops: float | None
    flops_pct: float | None
    """The stage's share of all steps' FLOPs."""
    devices: int
    step_us: float
    unprofiled_step_us: float | None
    overhead_pct: float | None
    busy_us: float
    idle_us: float | None
    model_tflops: float | None
    """Model FLOPs over the step's time, which is what MFU holds against the peak."""
    mfu_pct: float | None
    hfu_pct: float | None
    mfu_peak_tflops: float | None
    flops_basis: Basis
    mfu_peak: str
    mfu_bound: Bound | None
    tokens_per_second: float | None
    bandwidth_pct: float | None
    mfu_convention: str
    mfu_withheld: str | None


def step_rows(processes: list[Process], reference: ReferencePeak, incomplete: str | None) -> list[StepRow]:
    """A job's step takes as long as its slowest rank, by that rank's own clock."""
    by_number: defaultdict[tuple[int, bool], list[tuple[Process, Step]]] = defaultdict(list)
    for process in processes:
        for step in process.steps:
            by_number[step.number, step.is_apart].append((process, step))
    return [
        _row(
            number,
            found,
            reference,
            incomplete or ("not every rank recorded this step" if len(found) < len(processes) else None),
        )
        for (number, _), found in sorted(by_number.items(), key=lambda each: each[1][0][1].end_ns)
    ]


def _row(number: int, found: list[tuple[Process, Step]], reference: ReferencePeak, incomplete: str | None) -> StepRow:
    steps = [step for _, step in found]

    def total(name: str) -> Any:
        return sum(getattr(step, name) for step in steps)

    used = [device for process, _ in found for device in process.devices]
    peak = reference.of_all(used)
    step_ns, flops, basis = (
        max(step.step_ns for step in steps),
        total("flops"),
        max((s.basis for s in steps), key=BASES.index),
    )
    unprofiled = max(step.unprofiled_ns or 0 for step in steps) if all(step.unprofiled_ns for step in steps) else None
    untimed = next((process.timing_withheld for process, _ in found if process.timing_withheld), None)
    untimed = untimed or ("kernels are missing from the trace" if total("lost_kernels") else None)
    uncounted = total("unknown_ns") / max(total("duration_ns"), 1)
    own_ns, bounded = unprofiled or step_ns, total("bounded_ns") > 0
    too_loose = bounded and (total("ideal_ns") > total("rated_ns") or flops > (peak or inf) * 1e3 * own_ns)
    withheld = (
        untimed
        or incomplete
        or too_much_uncounted(uncounted)
        or (BOUND_ABOVE_PEAK if too_loose else None)
        or (None if peak else reference.if_unknown)
    )
    at_peak = None if withheld or not step_ns else peak
    has_rate = own_ns and total("model_flops") and not (untimed or incomplete or too_loose)
    devices = max(len(used), 1)
    busy_ns = total("busy_ns") / devices

    tokens = steps[0].tokens if len({step.tokens for step in steps}) == 1 else None  # such ranks share their requests
    bandwidths = [(device.hardware and device.hardware.bandwidth_gbs) or 0 for device in used]
    has_traffic = own_ns and not untimed and total("bytes_ns") >= _SIZED_SHARE * total("duration_ns") > 0

    def phase_us(phase: Phase) -> float:
        return sum(step.phase_ns.get(phase, 0) for step in steps) / 1000 / devices

    return {
        "step": number,
        "stage": next((step.stage for step in steps if step.stage), None),
        "launches": total("launches"),
        "flops": None if basis == "unknown" and not flops else flops,
        "model_flops": None if basis == "unknown" and not flops else total("model_flops"),
        "flops_basis": basis,
        "recomputed_flops": total("recomputed_flops"),
        "duration_us": total("duration_ns") / 1000,
        "forward_us": phase_us("forward"),
        "backward_us": phase_us("backward"),
        "optimizer_us": phase_us("optimizer"),
        "uncounted_us": total("unknown_ns") / 1000,
        "busy_us": busy_ns / 1000,
        "idle_us": None if untimed else max(own_ns - busy_ns, 0) / 1000,
        "step_us": step_ns / 1000,
        "unprofiled_step_us": unprofiled and unprofiled / 1000,
        "overhead_pct": unprofiled and 100 * (step_ns / unprofiled - 1),
        "tflops": flops / total("math_ns") / 1000 if total("math_ns") and not too_loose else None,
        "model_tflops": total("model_flops") / own_ns / 1000 if has_rate else None,
        "mfu_pct": at_peak and percent_of_peak(total("model_flops"), own_ns, at_peak),
        "hfu_pct": at_peak and percent_of_peak(flops, own_ns, at_peak),
        "devices": devices,
        "mfu_peak_tflops": peak,
        "mfu_withheld": withheld,
        "mfu_bound": _BOUNDS.get((not unprofiled, bounded)) if at_peak else None,
        "tokens": tokens,
        "tokens_per_second": tokens and 1e9 * tokens / own_ns if own_ns and not untimed else None,
        "bandwidth_pct": 100 * total("bytes") / own_ns / sum(bandwidths) if has_traffic and all(bandwidths) else None,
    }


def typical_steps(rows: list[StepRow], reference: ReferencePeak) -> list[TypicalStep]:
    """One for each stage: training first, and then by the number of steps."""
    by_stage: defaultdict[Stage | None, list[StepRow]] = defaultdict(list)
    for row in rows:
        by_stage[row["stage"]].append(row)
    all_flops = sum(row["flops"] or 0 for row in rows)
    found = [_typical(each, all_flops, reference) for each in by_stage.values()]
    return sorted(found, key=lambda each: (each["stage"] != "train", each["stage"] is None, -each["count"]))


def _typical(all_rows: list[StepRow], all_flops: int, reference: ReferencePeak) -> TypicalStep:
    rows = [row for row in all_rows if row["unprofiled_step_us"]] or all_rows
    bounds = {row["mfu_bound"] for row in rows} - {None}

    def overall(name: Literal["mfu_pct", "hfu_pct", "model_tflops"]) -> float | None:
        """All work over all time. Profiled times have outliers, so of those it is the median."""
        known = [(value, row["unprofiled_step_us"] or 0) for row in rows if (value := row[name]) is not None]
        if time := sum(time for _, time in known):
            return sum(value * time for value, time in known) / time
        return median_of([value for value, _ in known])

    mfu_pct = overall("mfu_pct")
    return {
        "stage": rows[0]["stage"],
        "count": len(all_rows),
        "model_flops": median_of([row["model_flops"] for row in rows]),
        "flops_pct": 100 * sum(row["flops"] or 0 for row in all_rows) / all_flops if all_flops else None,
        "devices": rows[0]["devices"],
        "step_us": median(row["step_us"] for row in rows),
        "unprofiled_step_us": median_of([row["unprofiled_step_us"] for row in rows]),
        "overhead_pct": median_of([row["overhead_pct"] for row in rows]),
        "busy_us": median(row["busy_us"] for row in rows),
        "idle_us": median_of([row["idle_us"] for row in rows]),
        "model_tflops": overall("model_tflops"),
        "mfu_pct": mfu_pct,
        "hfu_pct": overall("hfu_pct"),
        "mfu_peak_tflops": median_of([row["mfu_peak_tflops"] for row in rows]),
        "flops_basis": max((row["flops_basis"] for row in rows), key=BASES.index),
        "mfu_peak": str(reference),
        "mfu_bound": "roughly" if len(bounds) > 1 else next(iter(bounds), None),
        "tokens_per_second": median_of([row["tokens_per_second"] for row in rows]),
        "bandwidth_pct": median_of([row["bandwidth_pct"] for row in rows]),
        "mfu_convention": CONVENTION,
        "mfu_withheld": rows[0]["mfu_withheld"] if mfu_pct is None else None,
    }
