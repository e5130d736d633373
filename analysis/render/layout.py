"""What the default report and a view say, as blocks."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchflops.analysis.metrics.gap import AT_PEAK
from torchflops.analysis.render.bench_layout import bench_blocks
from torchflops.analysis.render.blocks import Block, Line, first_rows, grid, precision_grid
from torchflops.analysis.render.headline import headline, step_lines
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.findings.ranking import RankedFinding
from torchflops.analysis.reports.formatting import percent, size, time
from torchflops.analysis.reports.records import Coverage, DeviceRecord, Summary
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.views.sheet import View
from torchflops.columns import Coded
from torchflops.errors import plural
from torchflops.trace.metadata import Observed

_TOP_FINDINGS = 3
_VISIBLE_PCT = 0.5
_STRETCHED = 1.05
_HOW_TO_GET = "`torchflops record` does, and so does torch.profiler with with_stack=True."


def report_blocks(results: Results, with_findings: bool = True) -> list[Block]:
    summary = results.summary
    blocks: list[Block] = [Line(_heading(summary), style="heading")]
    if not summary["totals"]["launches"] and not summary["bench"]:
        return [*blocks, Line("Nothing that computes ran in this trace.")]
    if summary["bench"]:
        blocks += [*bench_blocks(summary["bench"], summary["precision"]), *_missing_peaks(summary)]
    else:
        blocks += [*headline(summary), *_caveats(summary), *_missing_peaks(summary), *_state(summary, results.observed)]
        blocks += [*_precision_table(summary, results.observed), *_time_table(summary)]
    return [*blocks, *_finding_lines(summary["findings"] * with_findings)]


def view_blocks(results: Results, view: View, most: int) -> list[Block]:
    table = view.build(results)
    blocks = first_rows(table, view.shown, most) or [Line(f"This trace has nothing to show by {view.name}.")]
    if view.name == "step":
        blocks += step_lines(results.summary)
    elif view.split and len(table) and (over := summed_over(results, view.name.split(","))):
        blocks.append(Line(f"Amounts are sums over {over}."))
    if view.name == "gap":
        blocks += _gap(results.summary)
    for name in unrecorded_places(results, view):
        blocks.append(Line(f"This trace does not say which {name} did the work. {_HOW_TO_GET}"))
    return blocks


def summed_over(results: Results, apart: Sequence[str]) -> str:
    processes = results.job.digest.processes
    gpus = sum(device.is_gpu for each in processes for device in each.devices)
    counts = {"step": max(len(each.steps) for each in processes) * ("step" not in apart)}
    counts["GPU" if gpus else "rank"] = (gpus or len(processes)) * ("rank" not in apart)
    return " and ".join(plural(number, name) for name, number in counts.items() if number > 1)


def unrecorded_places(results: Results, view: View) -> list[str]:
    places: dict[str, Coded[Any]] = {
        "module": results.ledger.module,
        "class": results.ledger.module_class,
        "line": results.ledger.source,
    }
    return [name for name in view.name.split(",") if name in places and not places[name].test(bool).any()]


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


def _precision_table(summary: Summary, observed: Observed) -> Iterator[Block]:
    rows = [
        row
        for row in summary["precision"]
        if row["flops"] or row["precision"] != "unknown" or row["unit"] == "tensor_core"
    ]
    if not rows:
        yield Line(
            "No arithmetic could be counted."
            if summary["totals"]["flops"] is None
            else f"{'torch' if observed.torch else 'It'} ran no products, convolutions or other counted arithmetic."
        )
        return
    yield Line("Arithmetic kernels alone, each against the peak of its own precision", style="heading")
    measured = any(each["peaks_measured"] for each in summary["devices"])
    yield precision_grid(rows, rows[0]["unit"] == "cpu", len({row["device"] for row in rows}) > 1, measured)


def _time_table(summary: Summary) -> Iterator[Block]:
    """For one step and one device, where all steps are of one stage and hold the work."""
    totals, stages = summary["totals"], summary["stages"]
    step_us = (stages[0]["unprofiled_step_us"] or stages[0]["step_us"]) if len(stages) == 1 else None
    categories = summary["typical_categories"] if step_us else summary["categories"]
    names = {} if any(device["is_gpu"] for device in summary["devices"]) else {"idle": "outside operators"}
    rows = [
        {"category": names.get(each["category"], each["category"]), "busy_us": each["busy_us"]}
        | {"time_pct": each["time_pct"], "bandwidth_pct": None if each.get("flops") else each.get("bandwidth_pct")}
        for each in sorted(categories, key=lambda each: -each["busy_us"])
        if (each["time_pct"] or 0) >= _VISIBLE_PCT
    ]
    if [each for each in rows if each["category"] != "other"]:
        over_all = ", over all devices" * (
            sum(device["count"] for device in summary["devices"] if device["is_gpu"]) > 1
        )
        heading = "Where a step's time goes" if step_us else f"Where the time goes{over_all}"
        is_stretched = step_us and stages[0]["busy_us"] > _STRETCHED * step_us
        yield Line(heading + ", as the profiler stretched it" * bool(is_stretched), style="heading")
        yield grid(rows, [f.CATEGORY, f.BUSY.headed("time"), f.TIME_PCT, f.BANDWIDTH_PCT.headed("of memory bandwidth")])
    if totals["idle_withheld"]:
        yield Line(f"Idle time is withheld: {totals['idle_withheld']}.")


def _gap(summary: Summary) -> Iterator[Line]:
    if any(part["gap"] == AT_PEAK for part in summary["gap"]):
        parts = sorted(
            (each for each in summary["gap"] if abs(each["time_pct"]) >= 1 or each["gap"] == AT_PEAK),
            key=lambda each: (each["gap"] != AT_PEAK, -each["time_pct"]),
        )
        yield Line(", ".join(f"{each['gap']} {percent(each['time_pct'])}" for each in parts), "Whole run")


def _caveats(summary: Summary) -> Iterator[Line]:
    on_gpu = any(device["is_gpu"] for device in summary["devices"])
    yield from _coverage(summary["coverage"], "GPU" if on_gpu else "operator")
    if unseen_us := summary["totals"]["unseen_us"]:
        yield Line(
            f"{time(unseen_us)} outside operators may hold arithmetic too, as in NumPy: declare any with "
            "torchflops.region",
            "Unseen",
        )


def _state(summary: Summary, observed: Observed) -> Iterator[Line]:
    memory, clocks = summary["memory"], summary["clocks"]
    kinds = {
        "allocated": memory["peak_allocated_bytes"],
        "reserved" if observed.allocator else "used": memory["peak_reserved_bytes"],
    }
    if peaks := [f"{size(amount)} {kind}" for kind, amount in kinds.items() if amount]:
        yield Line("peak " + ", ".join(peaks), "Memory")
    if clocks["sm_clock_mhz"] and clocks["throttle"] not in (None, "none"):
        power = f", {clocks['power_w']:.0f} W" if clocks["power_w"] else ""
        yield Line(f"{clocks['sm_clock_mhz']:,.0f} MHz{power}, throttled by: {clocks['throttle']}", "Clock")


def _coverage(coverage: Coverage, what: str) -> Iterator[Line]:
    if coverage["counted_pct"] is None or not (coverage["uncounted"] or coverage["upper_bound_pct"]):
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
        yield Line(f"What to change (savings are estimates, and overlap{more})", style="heading")
    for number, each in enumerate(shown, 1):
        yield Line(f"{each['title']}.{saving_text(each)} {each['evidence']}", f"{number}.")
        if where := where_text(each):
            yield Line(where, "in")
        yield Line(each["change"], "->")


def saving_text(finding: RankedFinding) -> str:
    if not finding["estimated_saving_us"]:
        return ""
    saving = f"{time(us)} a step" if (us := finding["step_saving_us"]) else time(finding["estimated_saving_us"])
    return f" Saves about {saving} ({finding['estimated_saving_pct']:.0f}%)."


def where_text(finding: RankedFinding) -> str:
    modules = (f"layer {name}" if name[0] in "*0123456789" else name for name in finding["modules"])
    return "; at ".join(filter(None, (", ".join(modules), ", ".join(finding["lines"]))))
