"""The default report as plain data: what `--format json` prints, and what the terminal and the page lay out."""

from collections import Counter
from typing import Any

from torchflops.analysis import bench_results, views
from torchflops.analysis.clocks import median_of
from torchflops.analysis.findings import Circumstances, find, is_host_copy
from torchflops.analysis.gap import run_parts
from torchflops.analysis.ledger import known_flops, summed
from torchflops.analysis.reasons import REMEDIES
from torchflops.analysis.summary import Process, Summary
from torchflops.analysis.utilisation import ReferencePeak, step_rows, typical_step
from torchflops.columns import Table


def judged_rows(ledger: Table) -> Table:
    """The GPUs' rows, or the CPU's where no GPU did anything."""
    on_gpu = ~ledger.kind.isin("cpu")
    return ledger[on_gpu] if on_gpu.any() else ledger


def idle_time_ns(processes: list[Process]) -> float | None:
    if any(each.wall_ns is None or any(step.lost_kernels for step in each.steps) for each in processes):
        return None
    return sum(max((each.wall_ns or 0) * len(each.devices) - each.busy_ns, 0) for each in processes)


def overview(summary: Summary, notes: list[str], reference: ReferencePeak, job_gap: str | None) -> dict[str, Any]:
    ledger, processes = summary.ledger, summary.processes
    judged, idle_ns = judged_rows(ledger), idle_time_ns(processes)
    step = typical_step(step_rows(processes, reference, job_gap), reference)
    bench = bench_results.with_comparisons([row for process in processes for row in process.bench])
    first = processes[0].metadata
    circumstances = Circumstances(
        idle_ns=_idle_in_steady_state(judged, step, idle_ns),
        profiled=not (step and step["unprofiled_step_us"]),
        devices=sum(len(process.devices) for process in processes),
        hfu_pct=step["hfu_pct"] if step else None,
        is_benchmark=bool(bench) or first.source == "ncu",
    )
    return {
        "source": first.source,
        "complete": not job_gap and all(process.metadata.complete for process in processes),
        "notes": notes,
        "devices": _devices(ledger, processes),
        "totals": _totals(ledger, judged, processes, idle_ns, job_gap),
        "precision": views.to_records(views.precision_view(ledger)),
        "categories": views.to_records(views.category_view(judged, idle_ns)),
        "coverage": _coverage(judged),
        "steps": step,
        "memory": {
            name: max((value for each in processes if (value := getattr(each, name)) is not None), default=None)
            for name in ("peak_allocated_bytes", "peak_reserved_bytes")
        },
        "clocks": {
            **{name: median_of([each.clocks[name] for each in processes]) for name in ("sm_clock_mhz", "power_w")},
            "throttle": ", ".join(sorted({each.clocks["throttle"] or "" for each in processes} - {""})) or None,
        },
        "job": _job(summary, job_gap) if len(processes) > 1 and first.world_size else None,
        "bench": {
            "results": bench,
            "crossovers": bench_results.crossovers(bench),
            "split": bench_results.split_results(bench),
            "blas": first.blas,
            "largest_square": first.largest_square,
        }
        if bench
        else None,
        "gap": run_parts(judged, idle_ns),
        "findings": find(ledger, circumstances),
    }


def _devices(ledger: Table, processes: list[Process]) -> list[dict[str, Any]]:
    numbers = Counter(device for process in processes for device in process.devices)
    return [
        {
            "name": device.name,
            "is_gpu": device.is_gpu,
            "count": numbers[device] or 1,
            "peaks": device.hardware and device.hardware.model,
            "peaks_measured": bool(device.hardware and device.hardware.measured),
            "threads": None if device.is_gpu else processes[0].metadata.cpu_threads,
        }
        for device in ledger.device.distinct().values
    ]


def _totals(
    ledger: Table, judged: Table, processes: list[Process], idle_ns: float | None, job_gap: str | None
) -> dict[str, Any]:
    total = summed(ledger)
    flops, basis = (known_flops(total)[0], total.basis.at(0)) if len(total) else (0, "exact")
    if any(process.lacks_kernels for process in processes):
        flops, basis = flops or None, "unknown"
    busy_ns, judged_flops = float(judged.busy_ns.sum()), judged.flops.sum()
    copies_ns = float(judged.busy_ns[is_host_copy(judged)].sum())
    wall_ns = None if idle_ns is None else max(process.wall_ns or 0 for process in processes)
    withheld = next((each.timing_withheld for each in processes if each.timing_withheld), None)

    def rate(nanoseconds: float | None) -> float | None:
        return judged_flops / nanoseconds / 1000 if nanoseconds and judged_flops else None

    return {
        "launches": int(ledger.launches.sum()),
        "flops": flops,
        "flops_basis": basis,
        "profiler_flops": ledger.profiler_flops.sum() or None,
        "duration_us": int(ledger.duration_ns.sum()) / 1000,
        "busy_us": busy_ns / 1000,
        "host_copies_us": copies_ns / 1000,
        "wall_us": wall_ns and wall_ns / 1000,
        "idle_pct": 100 * idle_ns / (idle_ns + busy_ns) if idle_ns is not None and busy_ns else None,
        "idle_withheld": (withheld or "kernels are missing from the trace")
        if idle_ns is None and len(ledger)
        else None,
        "tflops": rate(int(judged.math_ns.sum())),
        "tflops_without_copies": rate(busy_ns - copies_ns),
        "tflops_with_copies": rate(busy_ns),
        "wall_tflops": None if job_gap else rate(wall_ns),
    }


def _coverage(judged: Table) -> dict[str, Any]:
    whole = int(judged.duration_ns.sum())
    missing = views.to_records(summed(judged[judged.basis.isin("unknown")], "reason").select("reason", "duration_ns"))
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


def _job(summary: Summary, job_gap: str | None) -> dict[str, Any]:
    ranks = views.to_records(views.rank_view(summary))
    per_step = all(rank["steps"] for rank in ranks)
    compute = {rank["rank"]: rank["compute_us"] / (rank["steps"] if per_step else 1) for rank in ranks}
    slowest, typical = max(compute, key=compute.__getitem__, default=None), median_of(list(compute.values()))
    return {
        "ranks": len(summary.processes),
        "world_size": summary.processes[0].metadata.world_size,
        "incomplete": job_gap,
        "slowest_rank": slowest,
        "slowest_over_median": compute[slowest] / typical if typical else None,
        "exposed_communication_us": median_of([rank["exposed_communication_us"] for rank in ranks]),
    }


def _idle_in_steady_state(judged: Table, step: dict[str, Any] | None, idle_ns: float | None) -> float | None:
    """A typical step leaves out start-up, and the profiler's overhead where that was measured."""
    if idle_ns is None or not (step and step["busy_us"]):
        return idle_ns
    step_us: float = step["unprofiled_step_us"] or step["step_us"]
    return min(idle_ns, float(judged.busy_ns.sum()) * max(step_us / float(step["busy_us"]) - 1, 0))
