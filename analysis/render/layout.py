"""What the default report says, as blocks that the terminal, the page and a notebook each show in their way."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from torchflops.analysis.render.formatting import cell, percent, scaled, significant, size, time
from torchflops.analysis.views import to_records
from torchflops.errors import counted

if TYPE_CHECKING:
    from torchflops.analysis.report import Report

Data = dict[str, Any]
TOP_FINDINGS = 3
_BOUNDS: dict[str | None, str] = {"unknown": ">= ", "upper_bound": "<= "}


@dataclass(frozen=True)
class Line:
    text: str
    lead: str = ""
    style: Literal["plain", "heading", "warning"] = "plain"


@dataclass(frozen=True)
class Grid:
    rows: list[Data]
    columns: list[str]
    titles: dict[str, str] = field(default_factory=dict)

    def cell(self, row: Data, column: str) -> str:
        """A count that is only a bound says so."""
        bounded = column == "flops" and row.get(column)
        return _BOUNDS.get(row.get("flops_basis") if bounded else None, "") + cell(column, row.get(column))

    def is_text(self, column: str) -> bool:
        return any(isinstance(row.get(column), str) for row in self.rows)


Block = Line | Grid

READING_COLUMNS = {
    "precision": "unit precision tflops peak_tflops peak_pct speedup flops duration_us time_pct",
    "op": "op calls flops duration_us time_pct tflops tflops_with_helpers peak_pct gbs",
    "shape": "op shape precision unit calls duration_us tflops tflops_with_helpers peak_pct gbs",
    "kernel": "kernel unit precision launches duration_us time_pct tflops peak_pct gbs",
    "launch": "launch kernel op shape unit precision flops duration_us tflops peak_pct",
    "label": "label flops duration_us time_pct forward_us backward_us optimizer_us tflops peak_pct",
    "module": "module flops duration_us time_pct forward_us backward_us optimizer_us tflops peak_pct",
    "phase": "phase flops duration_us time_pct tflops peak_pct",
    "step": "step flops step_us unprofiled_step_us forward_us backward_us optimizer_us idle_us mfu_pct hfu_pct",
    "rank": "rank host flops compute_us exposed_communication_us tflops peak_pct peak_allocated_bytes",
    "category": "category launches busy_us time_pct flops tflops bytes gbs",
    "gap": "shape precision duration_us at_peak_us clock_us memory_us padding_us wave_us helpers_us remainder_us",
    "counters": (
        "kernel unit precision launches counted_flops model_flops flops_basis counted_over_model duration_us bytes"
    ),
    "bench": "rank device experiment precision unit m n k threads tflops peak_pct median_us spread_pct rel_error",
}


def grid(rows: list[Data], columns: str, **titles: str) -> Grid:
    """Without the columns that are empty."""
    names = columns.split() + ["uncounted_us"] * any(row.get("uncounted_us") for row in rows)
    if "uncounted_us" in names:
        titles["flops_pct"] = "of counted FLOPs"
    return Grid(
        rows, [name for name in names if name == names[0] or any(row.get(name) is not None for row in rows)], titles
    )


def report_blocks(summary: Data, findings: int = TOP_FINDINGS) -> list[Block]:
    blocks: list[Block] = [Line(_heading(summary), style="heading")]
    if not summary["totals"]["launches"] and not summary["bench"]:
        return [*blocks, Line("Nothing that computes ran in this trace.")]
    if summary["bench"]:
        from torchflops.analysis.render.bench_layout import bench_blocks

        blocks += bench_blocks(summary)
    else:
        blocks += [*_precision_table(summary), *_facts(summary)]
    return [*blocks, *_missing_peaks(summary), *finding_lines(summary["findings"], findings)]


def view_blocks(report: "Report", view: str, most: int) -> list[Block]:
    table = report.table(view)
    blocks: list[Block] = [grid(to_records(table[: most or None]), READING_COLUMNS[view])]
    if not len(table):
        blocks = [Line(f"This trace has nothing to show by {view}.")]
    elif 0 < most < len(table):
        blocks.append(Line(f"{len(table) - most:,} more rows with --top 0 or --format csv"))
    if view == "step" and report.summary["steps"]:
        blocks += step_lines(report.summary["steps"])
    return blocks


def _heading(summary: Data) -> str:
    def described(device: Data) -> str:
        name = device["name"] if device["count"] == 1 else f"{device['count']} x {device['name']}"
        if device["threads"] and not summary["bench"]:
            name += f", {counted(device['threads'], 'thread')}"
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


def _precision_table(summary: Data) -> Iterator[Block]:
    rows = [
        row
        for row in summary["precision"]
        if row["flops"] or row["precision"] != "unknown" or row["unit"] == "tensor_core"
    ]
    if not rows:
        yield Line(
            "No arithmetic could be counted."
            if summary["totals"]["flops"] is None
            else "No products, convolutions or other counted arithmetic ran."
        )
        return
    columns = (
        "device " * (len({row["device"] for row in rows}) > 1)
        + "unit precision tflops peak_tflops peak_pct speedup flops_pct time_pct"
    )
    measured = {"peak_tflops": "measured peak"} if any(each["peaks_measured"] for each in summary["devices"]) else {}
    yield grid(rows, columns, speedup="vs fp32" if rows[0]["unit"] == "cpu" else "vs CUDA-core fp32", **measured)


def _facts(summary: Data) -> Iterator[Line]:
    totals, on_gpu = summary["totals"], any(device["is_gpu"] for device in summary["devices"])
    yield Line(_work(totals, on_gpu, summary["job"]), "Work")
    if step := summary["steps"]:
        yield from step_lines(step)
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
    if any(part["gap"] == "at peak" for part in summary["gap"]):
        parts = sorted(
            (each for each in summary["gap"] if abs(each["time_pct"]) >= 1 or each["gap"] == "at peak"),
            key=lambda each: (each["gap"] != "at peak", -each["time_pct"]),
        )
        yield Line(", ".join(f"{each['gap']} {percent(each['time_pct'])}" for each in parts), "Gap")
    yield from _coverage(summary["coverage"], "GPU" if on_gpu else "operator")
    memory, clocks = summary["memory"], summary["clocks"]
    kinds = {
        "peak_allocated_bytes": "allocated",
        "peak_reserved_bytes": "used" if summary["source"] == "ncu" else "reserved",
    }
    if peaks := [f"{size(memory[key])} {kind}" for key, kind in kinds.items() if memory[key]]:
        yield Line("peak " + ", ".join(peaks), "Memory")
    if clocks["sm_clock_mhz"]:
        power = f", {clocks['power_w']:.0f} W" if clocks["power_w"] else ""
        yield Line(f"{clocks['sm_clock_mhz']:,.0f} MHz{power}, throttled by: {clocks['throttle']}", "Clock")


def _work(totals: Data, on_gpu: bool, job: Data | None) -> str:
    at_least = {"unknown": "at least ", "upper_bound": "at most "}.get(totals["flops_basis"], "")
    flops = "unknown FLOPs" if totals["flops"] is None else f"{at_least}{scaled(totals['flops'])}FLOP"
    text = f"{flops} in {time(totals['busy_us'])} of {'GPU' if on_gpu else 'operator'} time"
    if totals["tflops_with_copies"]:
        text += f": {significant(totals['tflops_without_copies'] or 0)} TFLOP/s" + (" a device" if job else "")
        if totals["host_copies_us"] > 0.005 * totals["busy_us"]:
            text += f", {significant(totals['tflops_with_copies'])} with host copies"
    if totals["wall_tflops"]:
        text += (
            f", {significant(totals['wall_tflops'])}{' aggregate' if job else ''} over {time(totals['wall_us'])} of "
            "wall time"
        )
    return text


def step_lines(step: Data) -> Iterator[Line]:
    text = f"{step['count']}, median {time(step['step_us'])}"
    if step["unprofiled_step_us"]:
        text += (
            f"; {time(step['unprofiled_step_us'])} before profiling began (overhead {step['overhead_pct']:+.0f}%), "
            "which MFU uses"
        )
    yield Line(text, "Steps")
    if step["mfu_pct"] is None:
        yield Line(f"withheld: {step['mfu_withheld']}", "MFU")
    else:
        bound = "at most " * (step["flops_basis"] == "upper_bound")
        yield Line(
            f"{bound}{significant(step['mfu_pct'])}%, HFU {significant(step['hfu_pct'])}%, of "
            f"{significant(step['mfu_peak_tflops'])} TFLOP/s{' over all GPUs' * (step['devices'] > 1)} "
            f"({step['mfu_peak']}); {step['mfu_convention']}",
            "MFU",
        )


def _coverage(coverage: Data, what: str) -> Iterator[Line]:
    if coverage["counted_pct"] is None:
        return
    bounded = f", {percent(coverage['upper_bound_pct'])} as an upper bound" if coverage["upper_bound_pct"] else ""
    yield Line(f"{percent(coverage['counted_pct'])} of {what} time has a FLOP count{bounded}", "Coverage")
    for each in coverage["uncounted"]:
        yield Line(f"{percent(each['time_pct'])} {each['reason']}: {each['remedy']}", " ")


def _missing_peaks(summary: Data) -> Iterator[Line]:
    busy = {row["device"] for row in summary["precision"] if row["flops"]}
    for device in summary["devices"]:
        if not device["peaks"] and device["name"] in busy:
            name_one = "name a device that `torchflops devices` lists with --hardware, or " * device["is_gpu"]
            yield Line(
                f"unknown for {device['name']}: {name_one}give --hardware a device file from `torchflops bench "
                "--ceilings FILE`",
                "Peak",
            )


def finding_lines(findings: list[Data], most: int) -> Iterator[Line]:
    """A rate above the peak casts doubt on the rest, so it is always shown."""
    if shown := [each for index, each in enumerate(findings) if index < most or each["kind"] == "above_peak"]:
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
