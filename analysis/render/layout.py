"""What the default report and a view say, as blocks."""

from collections.abc import Iterator

from torchflops.analysis.metrics.gap import AT_PEAK
from torchflops.analysis.metrics.utilisation import TypicalStep
from torchflops.analysis.render.bench_layout import bench_blocks
from torchflops.analysis.render.blocks import Block, Line, first_rows, precision_grid
from torchflops.analysis.reports.findings import RankedFinding
from torchflops.analysis.reports.formatting import percent, scaled, significant, size, time
from torchflops.analysis.reports.records import Coverage, DeviceRecord, JobRecord, Summary, Totals
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.views.sheet import View
from torchflops.analysis.reports.views.steps import STEP_VIEW
from torchflops.errors import plural
from torchflops.trace.metadata import Observed

_TOP_FINDINGS = 3
_WHY_BOUND: dict[str | None, str] = {
    "at least": "; a lower bound, since the profiler slowed these steps",
    "at most": "; some FLOPs are an upper bound",
    "roughly": "; some FLOPs are an upper bound, and the profiler slowed these steps",
}


def report_blocks(results: Results, with_findings: bool = True) -> list[Block]:
    summary = results.summary
    blocks: list[Block] = [Line(_heading(summary), style="heading")]
    if not summary["totals"]["launches"] and not summary["bench"]:
        return [*blocks, Line("Nothing that computes ran in this trace.")]
    if summary["bench"]:
        blocks += bench_blocks(summary["bench"], summary["precision"])
    else:
        blocks += [*_precision_table(summary), *_facts(summary, results.observed)]
    return [*blocks, *_missing_peaks(summary), *_finding_lines(summary["findings"] * with_findings)]


def view_blocks(results: Results, view: View, most: int) -> list[Block]:
    table = view.build(results)
    blocks = first_rows(table, view.shown, most) or [Line(f"This trace has nothing to show by {view.name}.")]
    if view is STEP_VIEW:
        blocks += _step_lines(results.summary["stages"])
    return blocks


def _heading(summary: Summary) -> str:
    def described(device: DeviceRecord) -> str:
        name = device["name"] if device["count"] == 1 else f"{device['count']} x {device['name']}"
        if device["threads"] and not summary["bench"]:
            name += f", {plural(device['threads'], 'thread')}"
        if device["peaks_measured"]:
            return f"{name} (against measured ceilings)"
        return (
            f"{name} (peaks of {device['peaks']})"
            if device["peaks"] and device["peaks"].split()[0] not in name
            else name
        )

    return ("; ".join(map(described, summary["devices"])) or "Nothing measured") + (
        "" if summary["complete"] else "  [partial]"
    )


def _precision_table(summary: Summary) -> Iterator[Block]:
    rows = [
        row
        for row in summary["precision"]
        if row["flops"] or row["precision"] != "unknown" or row["unit"] == "tensor_core"
    ]
    if not rows:
        yield Line(
            "No arithmetic could be counted."
            if summary["totals"]["flops"] is None
            else "torch ran no products, convolutions or other counted arithmetic."
        )
        return
    measured = any(each["peaks_measured"] for each in summary["devices"])
    yield precision_grid(rows, rows[0]["unit"] == "cpu", len({row["device"] for row in rows}) > 1, measured)


def _facts(summary: Summary, observed: Observed) -> Iterator[Line]:
    totals, on_gpu = summary["totals"], any(device["is_gpu"] for device in summary["devices"])
    yield Line(_work(totals, on_gpu, summary["job"]), "Work")
    yield from _step_lines(summary["stages"])
    if job := summary["job"]:
        slowest = (
            f"; rank {job['slowest_rank']} computes longest, {job['slowest_over_median']:.2f}x the median"
            if job["slowest_over_median"]
            else ""
        )
        exposed = (
            f"; {time(job['exposed_communication_us'])} of communication is not hidden (median)"
            if job["exposed_communication_us"]
            else ""
        )
        yield Line(f"{job['ranks']} of {job['world_size'] or 'unknown'} ranks{slowest}{exposed}", "Job")
    shares = sorted(summary["categories"], key=lambda each: -each["busy_us"])
    idle = f"; idle time withheld: {totals['idle_withheld']}" if totals["idle_withheld"] else ""
    names = {"idle": "idle" if on_gpu else "outside operators"}
    yield Line(
        ", ".join(
            f"{names.get(each['category'], each['category'])} {percent(each['time_pct'])}"
            for each in shares
            if (each["time_pct"] or 0) >= 0.05
        )
        + idle,
        "Time",
    )
    if any(part["gap"] == AT_PEAK for part in summary["gap"]):
        parts = sorted(
            (each for each in summary["gap"] if abs(each["time_pct"]) >= 1 or each["gap"] == AT_PEAK),
            key=lambda each: (each["gap"] != AT_PEAK, -each["time_pct"]),
        )
        yield Line(", ".join(f"{each['gap']} {percent(each['time_pct'])}" for each in parts), "Gap")
    yield from _coverage(summary["coverage"], "GPU" if on_gpu else "operator")
    if totals["unseen_us"]:
        yield Line(
            f"{time(totals['unseen_us'])} outside operators may hold arithmetic too, as in NumPy: declare any with "
            "torchflops.region",
            " ",
        )
    memory, clocks = summary["memory"], summary["clocks"]
    kinds = {
        "allocated": memory["peak_allocated_bytes"],
        "reserved" if observed.allocator else "used": memory["peak_reserved_bytes"],
    }
    if peaks := [f"{size(amount)} {kind}" for kind, amount in kinds.items() if amount]:
        yield Line("peak " + ", ".join(peaks), "Memory")
    if clocks["sm_clock_mhz"]:
        power = f", {clocks['power_w']:.0f} W" if clocks["power_w"] else ""
        yield Line(f"{clocks['sm_clock_mhz']:,.0f} MHz{power}, throttled by: {clocks['throttle']}", "Clock")


def _work(totals: Totals, on_gpu: bool, job: JobRecord | None) -> str:
    at_least = {"unknown": "at least ", "upper_bound": "at most "}.get(totals["flops_basis"], "")
    flops = "unknown FLOPs" if totals["flops"] is None else f"{at_least}{scaled(totals['flops'])}FLOP"
    text = f"{flops} in {time(totals['busy_us'])} of {'GPU' if on_gpu else 'operator'} time"
    if totals["tflops_with_copies"]:
        text += f": {significant(totals['tflops_without_copies'] or 0)} TFLOP/s" + (" a device" if job else "")
        if totals["host_copies_us"] > 0.005 * totals["busy_us"]:
            text += f", {significant(totals['tflops_with_copies'])} with host copies"
    if totals["wall_tflops"]:
        base = "of wall time" if totals["time_base"] == "profiled" else "without the profiler"
        text += (
            f", {significant(totals['wall_tflops'])}{' aggregate' if job else ''} over "
            f"{time(totals['wall_us'] or 0)} {base}"
        )
    return text


def _step_lines(stages: list[TypicalStep]) -> Iterator[Line]:
    for step in stages:
        text = f"{step['count']} {step['stage'] or 'other' * (len(stages) > 1)}".strip()
        if len(stages) > 1 and step["flops_pct"]:
            text += f", with {percent(step['flops_pct'])} of the FLOPs"
        text += f", median {time(step['unprofiled_step_us'] or step['step_us'])}"
        if step["unprofiled_step_us"]:
            text += f" ({time(step['step_us'])} under the profiler, {step['overhead_pct']:+.0f}%)"
        if step["tokens_per_second"]:
            text += f", {step['tokens_per_second']:,.0f} tokens/s"
        if step["stage"] == "decode" and step["bandwidth_pct"]:
            text += f", at least {percent(step['bandwidth_pct'])} of the memory's bandwidth"
        yield Line(text, "Steps")
        yield Line(_mfu(step, with_reference=step is stages[0]), "MFU")


def _mfu(step: TypicalStep, with_reference: bool) -> str:
    if step["mfu_pct"] is None:
        return f"withheld: {step['mfu_withheld']}"
    text = (
        f"{step['mfu_bound'] or ''} {significant(step['mfu_pct'])}%, HFU {significant(step['hfu_pct'] or 0)}%".strip()
    )
    if with_reference:
        text += (
            f", of {significant(step['mfu_peak_tflops'] or 0)} TFLOP/s{' over all devices' * (step['devices'] > 1)} "
            f"({step['mfu_peak']}); {step['mfu_convention']}"
        )
    return text + _WHY_BOUND.get(step["mfu_bound"], "")


def _coverage(coverage: Coverage, what: str) -> Iterator[Line]:
    if coverage["counted_pct"] is None:
        return
    bounded = f", {percent(coverage['upper_bound_pct'])} as an upper bound" if coverage["upper_bound_pct"] else ""
    yield Line(f"{percent(coverage['counted_pct'])} of {what} time has a FLOP count{bounded}", "Coverage")
    for each in coverage["uncounted"]:
        yield Line(f"{percent(each['time_pct'])} {each['reason']}: {each['remedy']}", " ")


def _missing_peaks(summary: Summary) -> Iterator[Line]:
    busy = {row["device"] for row in summary["precision"] if row["flops"]}
    for device in summary["devices"]:
        if not device["peaks"] and device["name"] in busy:
            name_one = "name a device that `torchflops devices` lists with --hardware, or " * device["is_gpu"]
            yield Line(
                f"unknown for {device['name']}: {name_one}give --hardware a device file from `torchflops bench "
                "--ceilings FILE`",
                "Peak",
            )


def _finding_lines(findings: list[RankedFinding]) -> Iterator[Line]:
    """A rate above the peak casts doubt on the rest, so it is always shown."""
    if shown := [each for index, each in enumerate(findings) if index < _TOP_FINDINGS or each["kind"] == "above_peak"]:
        more = f"; {len(findings) - len(shown)} more with --format json" if len(findings) > len(shown) else ""
        yield Line(f"Findings (savings are estimates{more})", style="heading")
    for number, each in enumerate(shown, 1):
        saving = (
            f" Saves about {time(each['estimated_saving_us'])} ({each['estimated_saving_pct']:.0f}%)."
            if each["estimated_saving_us"]
            else ""
        )
        yield Line(f"{each['title']}.{saving} {each['evidence']}", f"{number}.")
        yield Line(each["change"], "->")
