"""The default report as plain data: what `--format json` prints, and what the terminal and the page lay out."""

from collections import Counter
from collections.abc import Iterable

from torchflops.analysis.formulas.reasons import REMEDIES
from torchflops.analysis.formulas.work import Basis
from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.join.waits import Waits
from torchflops.analysis.metrics.bench import crossovers, split_results
from torchflops.analysis.metrics.clocks import Clocks, median_of
from torchflops.analysis.metrics.digest import Process, idle_time_ns
from torchflops.analysis.metrics.gap import run_parts
from torchflops.analysis.metrics.ledger import (
    above_peak_by_a_bound,
    bandwidth_pct,
    in_usual_steps,
    judged_rows,
    known_flops,
    summed,
)
from torchflops.analysis.metrics.steps import Step
from torchflops.analysis.metrics.utilisation import TypicalStep, typical_steps
from torchflops.analysis.reports.findings.finding import Circumstances
from torchflops.analysis.reports.findings.ranking import find
from torchflops.analysis.reports.records import Coverage, DeviceRecord, JobRecord, Summary, Totals
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.bench import bench_results
from torchflops.analysis.reports.views.precision import PRECISION_VIEW
from torchflops.analysis.reports.views.ranks import RANK_VIEW
from torchflops.analysis.reports.views.sheet import Row
from torchflops.analysis.reports.views.work import CATEGORY_VIEW
from torchflops.columns import Mask, Table

_MORE_THAN_PYTHON_NS = 3e6
_WORTH_NAMING = 0.02  # of the wall time, by which a rank waits less than the median


def summary_of(subject: Subject, notes: list[str]) -> tuple[Summary, list[Mask]]:
    """With the rows of the ledger that each finding blames."""
    ledger, processes, incomplete = subject.ledger, subject.job.digest.processes, subject.job.incomplete
    judged, idle_ns = judged_rows(ledger), idle_time_ns(processes)
    stages, bench = typical_steps(subject.steps, subject.reference), bench_results(subject)
    step, first = next(iter(stages), None), processes[0].metadata
    totals = _totals(ledger, judged, processes, idle_ns, incomplete)
    clocks: Clocks = {
        "sm_clock_mhz": median_of([each.clocks["sm_clock_mhz"] for each in processes]),
        "power_w": median_of([each.clocks["power_w"] for each in processes]),
        "throttle": ", ".join(sorted({each.clocks["throttle"] or "" for each in processes} - {""})) or None,
    }
    job = _job(subject) if len(processes) > 1 and first.world_size else None
    devices = sum(len(process.devices) for process in processes)
    steps, steady_idle_ns = _in_typical_steps(judged, processes, stages, devices)
    circumstances = Circumstances(
        idle_ns=steady_idle_ns if steps else idle_ns,
        stalled_share=_stalled_share(processes),
        profiled=totals["time_base"] == "profiled",
        stretch=1 + max((step and step["overhead_pct"]) or 0, 0) / 100,
        devices=devices,
        hfu_pct=step["hfu_pct"] if step else None,
        reads_a_dataset=bool(ledger.phase.isin("backward").any()) or any(each.loads_data for each in processes),
        uses_cuda=all(each.uses_cuda for each in processes),
        uses_torch=any(each.metadata.observed.torch for each in processes),
        is_benchmark=bool(bench) or first.observed.counters,
        steps=steps,
        waits=Waits.concat([each.waits for each in processes]),
        throttle=clocks["throttle"],
        sm_clock_mhz=clocks["sm_clock_mhz"],
        awaited_rank=job["slowest_rank"] if job and job["awaited"] else None,
    )
    findings = find(ledger, circumstances)
    summary: Summary = {
        "source": first.source,
        "complete": not incomplete and all(process.metadata.complete for process in processes),
        "notes": notes,
        "devices": _devices(ledger, processes),
        "totals": totals,
        "precision": PRECISION_VIEW.build(subject).rows(),
        "categories": CATEGORY_VIEW.build(subject).rows(),
        "typical_categories": _typical_categories(subject, step) if step and len(stages) == 1 else [],
        "causal_attention": bool(
            (ledger.category.isin("attention") & ledger.shape.test(lambda shape: "causal" in (shape or ""))).any()
        ),
        "coverage": _coverage(judged),
        "steps": step,
        "stages": stages,
        "memory": {
            "peak_allocated_bytes": _highest(each.peak_allocated_bytes for each in processes),
            "peak_reserved_bytes": _highest(each.peak_reserved_bytes for each in processes),
        },
        "clocks": clocks,
        "job": job,
        "bench": {
            "results": bench,
            "crossovers": crossovers(bench),
            "split": split_results(bench),
            "blas": first.blas,
            "largest_square": first.largest_square,
        }
        if bench
        else None,
        "gap": run_parts(judged, idle_ns),
        "findings": [finding for finding, _ in findings],
    }
    return summary, [rows for _, rows in findings]


def _typical_categories(subject: Subject, step: TypicalStep) -> list[Row]:
    """The steps' mix of work, scaled to the typical step, so that the rows add up to its time."""
    table = summed(judged_rows(subject.ledger), "category")
    busy = table.busy_ns * table.stepped_ns / table.duration_ns.clip(1)
    columns = {"busy_us": busy / max(busy.sum(), 1) * step["busy_us"], "bandwidth_pct": bandwidth_pct(table)}
    rows = Table(category=table.category, flops=table.flops, **columns).records()
    rows += [{"category": "idle", "flops": 0, "busy_us": step["idle_us"], "bandwidth_pct": None}] * bool(
        step["idle_us"]
    )
    whole = sum(each["busy_us"] for each in rows)
    return [each | {"time_pct": 100 * each["busy_us"] / whole if whole else None} for each in rows]


def _highest(values: Iterable[int | None]) -> int | None:
    return max((value for value in values if value is not None), default=None)


def _devices(ledger: Ledger, processes: list[Process]) -> list[DeviceRecord]:
    numbers = Counter(device for process in processes for device in process.devices)
    return [
        {
            "name": device.name,
            "is_gpu": device.is_gpu,
            "count": numbers[device] or 1,
            "peaks": device.hardware.model if device.hardware else None,
            "peaks_measured": bool(device.hardware and device.hardware.measured),
            "threads": None if device.is_gpu else processes[0].metadata.cpu_threads,
        }
        for device in ledger.device.distinct().values
    ]


def _totals(
    ledger: Ledger, judged: Ledger, processes: list[Process], idle_ns: float | None, incomplete: str | None
) -> Totals:
    total = summed(ledger)
    flops = known_flops(total)[0] if len(total) else 0
    basis: Basis = total.basis.at(0) if len(total) else "exact"
    if any(process.lacks_kernels for process in processes):
        flops, basis = flops or None, "unknown"
    if unseen_ns := sum(process.unseen_ns for process in processes):
        basis = "unknown"
    too_loose = above_peak_by_a_bound(summed(judged)).any()
    busy_ns, judged_flops = float(judged.busy_ns.sum()), judged.flops.sum()
    copies_ns = float(judged.busy_ns[judged.is_host_copy].sum())
    wall_ns = None if idle_ns is None else max(process.wall_ns or 0 for process in processes)
    withheld = next((each.timing_withheld for each in processes if each.timing_withheld), None)

    def rate(nanoseconds: float | None) -> float | None:
        return judged_flops / nanoseconds / 1000 if nanoseconds and judged_flops and not too_loose else None

    return {
        "launches": int(ledger.launches.sum()),
        "flops": flops,
        "flops_basis": basis,
        "profiler_flops": ledger.profiler_flops.sum() or None,
        "duration_us": int(ledger.duration_ns.sum()) / 1000,
        "busy_us": busy_ns / 1000,
        "host_copies_us": copies_ns / 1000,
        "wall_us": wall_ns and wall_ns / 1000,
        "time_base": "unprofiled"
        if any(step.unprofiled_ns for each in processes for step in each.steps)
        else "profiled",
        "unseen_us": unseen_ns / 1000,
        "idle_pct": 100 * idle_ns / (idle_ns + busy_ns) if idle_ns is not None and busy_ns else None,
        "idle_withheld": (withheld or "kernels are missing from the trace")
        if idle_ns is None and len(ledger)
        else None,
        "tflops": rate(int(judged.math_ns.sum())),
        "tflops_without_copies": rate(busy_ns - copies_ns),
        "tflops_with_copies": rate(busy_ns),
        "wall_tflops": None if incomplete else rate(wall_ns),
    }


def _coverage(judged: Ledger) -> Coverage:
    whole = int(judged.duration_ns.sum())
    missing = summed(judged[judged.basis.isin("unknown")], "reason").select("reason", "duration_ns").records()
    return {
        "counted_pct": 100 * (1 - int(judged.unknown_ns.sum()) / whole) if whole else None,
        "upper_bound_pct": 100 * int(judged.duration_ns[judged.basis.isin("upper_bound")].sum()) / whole
        if whole
        else None,
        "uncounted": [
            {
                "reason": each["reason"],
                "duration_us": each["duration_ns"] / 1000,
                "time_pct": 100 * each["duration_ns"] / max(whole, 1),
                "remedy": REMEDIES[each["reason"]],
            }
            for each in sorted(missing, key=lambda each: -each["duration_ns"])
        ],
    }


def _job(subject: Subject) -> JobRecord:
    processes, ranks = subject.job.digest.processes, RANK_VIEW.build(subject).rows()
    per_step = all(rank["steps"] for rank in ranks)
    compute = {rank["rank"]: rank["compute_us"] / (rank["steps"] if per_step else 1) for rank in ranks}
    slowest, typical = max(compute, key=compute.__getitem__, default=None), median_of(list(compute.values()))
    waits = {rank["rank"]: rank["wait_us"] for rank in ranks if rank["wait_us"] is not None}
    wait_us = median_of(sorted(waits.values())[1:])  # of the others
    wall_us = max((rank["wall_us"] or rank["duration_us"] for rank in ranks), default=0)
    awaited = len(waits) == len(ranks) > 1 and (wait_us or 0) - min(waits.values()) > _WORTH_NAMING * wall_us
    slowest = min(waits, key=waits.__getitem__) if awaited else slowest
    return {
        "ranks": len(processes),
        "world_size": processes[0].metadata.world_size,
        "incomplete": subject.job.incomplete,
        "slowest_rank": slowest,
        "awaited": awaited,
        "wait_us": wait_us,
        "slowest_over_median": compute[slowest] / typical if typical else None,
        "exposed_communication_us": median_of([rank["exposed_communication_us"] for rank in ranks]),
    }


def _in_typical_steps(
    judged: Ledger, processes: list[Process], stages: list[TypicalStep], devices: int
) -> tuple[float, float | None]:
    """How many typical steps the usual steps' work fills, and their idle time."""
    count = sum(each["count"] for each in stages)
    busy_ns = 1000 * devices * sum(each["count"] * each["busy_us"] for each in stages)
    if (
        not busy_ns
        or 2 * sum(step.duration_ns for each in processes for step in each.steps) <= judged.duration_ns.sum()
    ):
        return 0, None
    times = float(in_usual_steps(judged).busy_ns.sum()) / busy_ns
    if any(each["idle_us"] is None for each in stages):
        return times * count, None
    return times * count, times * 1000 * devices * sum(each["count"] * (each["idle_us"] or 0) for each in stages)


def _stalled_share(processes: list[Process]) -> float | None:
    """Of a typical step's idle time. All that the profiler added may lie in the stalls, so it is taken off."""

    def share(step: Step, own_ns: float, devices: int) -> float:
        stalled_ns = step.stall_ns / devices - (step.step_ns - own_ns)
        return stalled_ns / max(own_ns - step.busy_ns / devices, 1) if stalled_ns > _MORE_THAN_PYTHON_NS else 0

    steps = ((step, len(each.devices)) for each in processes for step in each.steps)
    return median_of([share(step, step.unprofiled_ns, devices) for step, devices in steps if step.unprofiled_ns])
