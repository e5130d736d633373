"""What `torchflops project` prints."""

from collections.abc import Iterator

from torchflops.analysis.render.blocks import Block, Line, grid
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.formatting import significant, size, time, times
from torchflops.analysis.reports.projection import MEASURES, ProjectionSummary

_VISIBLE = 0.005


def projection_blocks(summary: ProjectionSummary) -> list[Block]:
    rows = [row for row in summary["categories"] if row["measured_us"] > _VISIBLE * summary["measured_busy_us"]]
    return [
        *opening(summary),
        Line(f"Kernels of {'a step' if summary['per'] == 'step' else 'the run'}", style="heading"),
        grid(rows, [f.CATEGORY, *MEASURES]),
    ]


def opening(summary: ProjectionSummary) -> list[Block]:
    return [
        Line(f"{summary['source']} -> {summary['target']}: an estimate, with the same host", style="heading"),
        *_leads(summary),
        *(Line(note, "Note") for note in summary["notes"]),
    ]


def _leads(summary: ProjectionSummary) -> Iterator[Line]:
    def change(measured: float, *estimates: float | None) -> str:
        likely, low, high = (time(each or 0) for each in estimates)
        return f"{time(measured)} -> about {likely} ({low} to {high})"

    if measured := summary["measured_step_us"]:
        step = change(measured, summary["step_us"], summary["step_low_us"], summary["step_high_us"])
        yield Line(f"{step}, {times(summary['speedup'])} as fast", "Step" if summary["per"] == "step" else "Run")
    if (own := summary["measured_mfu_pct"]) and summary["mfu_pct"]:
        likely, low, high = (
            significant(each or 0) for each in (summary["mfu_pct"], summary["mfu_low_pct"], summary["mfu_high_pct"])
        )
        yield Line(f"{significant(own)}% -> about {likely}% ({low} to {high}%), each of its own GPU's peak", "MFU")
    yield Line(
        change(summary["measured_busy_us"], summary["busy_us"], summary["busy_low_us"], summary["busy_high_us"]), "Busy"
    )
    if summary["host_bound"]:
        yield Line(f"needs about {time(summary['host_us'] or 0)}, and would set the pace there", "Host")
    yield Line(_memory(summary), "Memory")


def _memory(summary: ProjectionSummary) -> str:
    needed, room, fits = summary["memory_needed_bytes"], summary["memory_bytes"], summary["memory_fits"]
    if not room:
        return f"unknown: the memory of {summary['target']} is not listed"
    has = f"{summary['target']} has {room / 2**30:.0f} GB"
    if not needed:
        return f"fits: {has}, no less than this GPU" if fits else f"unknown: the trace has no peak memory, and {has}"
    verdict = {True: "fits", False: "does not fit", None: "may just fit"}[fits]
    return f"{verdict}: tensors took {size(needed)} at their peak, and {has}"
