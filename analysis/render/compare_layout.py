"""What `torchflops compare` prints."""

from collections.abc import Iterator, Sequence

from torchflops.analysis.render.blocks import Block, Line, first_rows, grid
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.compare.pairing import AFTER, AFTER_OP, BEFORE, CHANGE, MEASURES, MOVED, SPEEDUP
from torchflops.analysis.reports.compare.runs import ComparisonSummary, TwoRuns
from torchflops.analysis.reports.formatting import scaled, significant, size, time
from torchflops.analysis.reports.views.sheet import Sheet
from torchflops.columns import Coded, apply

TOP_CHANGES = 12
_VISIBLE = 0.002  # of the longer run
_PER = {
    "call": "for one call of each case that both ran (medians)",
    "step": "a step (median)",
    "run": "over each whole run, since both need steps to compare those",
}
_TIMES = [BEFORE["us"], AFTER["us"], CHANGE]


def comparison_blocks(runs: TwoRuns, most: int = TOP_CHANGES) -> list[Block]:
    summary = runs.summary
    blocks = opening(summary)
    least_us = _VISIBLE * max(summary["before_busy_us"], summary["after_busy_us"])
    if categories := [row for row in summary["categories"] if abs(row["change_us"]) > least_us]:
        blocks += [Line("What explains the change", style="heading"), grid(categories, [f.CATEGORY, *_TIMES])]
    heading = f"The {'cases' if runs.per == 'call' else 'operators'} that changed most"
    return [*blocks, Line(heading, style="heading"), *change_blocks(runs.operators, most)]


def opening(summary: ComparisonSummary) -> list[Block]:
    devices = [", ".join(each) for each in (summary["before_devices"], summary["after_devices"])]
    return [Line(" -> ".join(dict.fromkeys(devices)), style="heading"), *_leads(summary)]


def caveats(runs: TwoRuns, views: Sequence[str]) -> list[Line]:
    compiled = {bool(run.ledger.construct.isin("compiled code").any()) for run in (runs.before, runs.after)}
    if len(compiled) == 1 or {"module", "class", "line"}.isdisjoint(views):
        return []
    return [Line("Compiled code has only its outermost module and line, so work has moved there from the other rows.")]


def change_blocks(sheet: Sheet, most: int) -> list[Block]:
    """Columns that only repeat another are left out."""
    keys, columns = [field for field in sheet.columns if field not in (*MEASURES, AFTER_OP)], dict(sheet.columns)
    if AFTER_OP in columns:
        keys.insert(1, AFTER_OP.headed("becomes"))
        columns[AFTER_OP] = apply(
            lambda old, new: None if old == new else new,
            *(Coded.of(columns[each].tolist()) for each in (f.OP, AFTER_OP)),
        )
    precisions = BEFORE["precision"], AFTER["precision"]
    sides = [columns[each].tolist() for each in precisions]
    differs = any(old and new and old != new for old, new in zip(*sides, strict=True))
    names = list(zip(*(columns[key].tolist() for key in keys), strict=True))
    differs |= len(set(names)) < len(names)
    return first_rows(Sheet(columns), [*keys, *_TIMES, SPEEDUP, *precisions * differs, MOVED], most)


def _leads(summary: ComparisonSummary) -> Iterator[Line]:
    def change(growth: float | None, noise: float | None) -> str:
        within = f", within the noise of {noise:.0f}%" if growth and noise and abs(growth) <= noise else ""
        return "" if growth is None else f" ({growth:+.1f}%{within})"

    if summary["before_step_us"] and summary["after_step_us"]:
        noise = summary["step_noise_pct"]
        yield Line(
            f"{time(summary['before_step_us'])} -> {time(summary['after_step_us'])}"
            + change(summary["step_slowdown_pct"], noise)
            + " under the profiler, which stretches steps; so a gate does not judge this" * (noise is None),
            "Step",
        )
    if summary["before_mfu_pct"] and summary["after_mfu_pct"]:
        profiled = ", on the time that each report uses" * (summary["step_noise_pct"] is None)
        yield Line(
            f"{significant(summary['before_mfu_pct'])}% -> {significant(summary['after_mfu_pct'])}%{profiled}", "MFU"
        )
    if (old := summary["before_peak_allocated_bytes"]) and (new := summary["after_peak_allocated_bytes"]):
        yield Line(f"{size(old)} -> {size(new)} allocated at the peak", "Memory")
    busy = f"{time(summary['before_busy_us'])} -> {time(summary['after_busy_us'])}"
    yield Line(
        f"{busy}{change(summary['busy_slowdown_pct'], summary['busy_noise_pct'])} {_PER[summary['per']]}", "Busy"
    )
    for move, flops in summary["moved_flops"].items():
        yield Line(f"{scaled(flops)}FLOP: {MOVED.text(move)}", "Moved")
