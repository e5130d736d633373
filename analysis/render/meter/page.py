"""A metered run as one HTML page."""

from collections.abc import Iterator, Sequence

from torchflops.analysis.render.blocks import grid
from torchflops.analysis.render.meter.curves import binned, measure_of
from torchflops.analysis.render.meter.layout import meter_blocks
from torchflops.analysis.render.page.document import Panel, Section, document, name_of
from torchflops.analysis.render.page.panels import series, table_section
from torchflops.analysis.render.palette import BLUE, GREY, VERMILION
from torchflops.analysis.reports.meter.results import MeterResults
from torchflops.analysis.reports.meter.views import meter_view
from torchflops.analysis.reports.views.sheet import Row

_MOST_STEPS = 20_000


def meter_page(results: MeterResults, files: Sequence[str]) -> str:
    sections = [Section("answer", "Summary", blocks=meter_blocks(results.summary), figures=list(_over_time(results)))]
    for name in ("stretch", "rank", "step"):
        view, about = meter_view(name), ""
        if len(sheet := view.build(results)) > _MOST_STEPS and name == "step":
            about = f"The last {_MOST_STEPS:,} of {len(sheet):,} steps. --by step gives all as CSV."
            sheet = sheet[-_MOST_STEPS:]
        if len(rows := sheet.rows()) > (name == "rank"):
            figures = list(_ranks(rows)) if name == "rank" else []
            shown = [each for each in view.shown if each.name != "run" or len(results.runs) > 1]
            sections.append(table_section(name, view.title, about, grid(rows, shown), figures))
    return document(name_of(files), results.job.notes, sections)


def _over_time(results: MeterResults) -> Iterator[Panel]:
    summary = results.summary
    measure = measure_of(summary)
    for stage in (each["stage"] for each in summary["stages"]):
        labels, means, lows = list[str](), list[float](), list[float]()
        for run in results.runs:
            if bins := binned(run, stage, measure, summary):
                prefix = f"run {run.number}, " * (len(results.runs) > 1)
                labels += [f"{prefix}{step}" for step in run.steps.step[bins.firsts].tolist()]
                means, lows = means + bins.means.tolist(), lows + bins.lows.tolist()
        lines = [(measure.unit, BLUE, means)]
        about = f"In {measure.unit}."
        if any(low < 0.999 * mean for low, mean in zip(lows, means, strict=True)):
            lines.append(("the slowest step", GREY, lows))
            about += " A point is the work over the time of all steps up to the next."
        if labels:
            title = f"{measure.name} over time{f', {stage}' * bool(stage)}."
            yield series(title, about, labels, "significant", *lines, lines=True, axis="step")


def _ranks(rows: list[Row]) -> Iterator[Panel]:
    if any(row["own_us"] for row in rows):
        usual, slow = (
            [row["own_us"] if bool(row["slow"]) == is_slow else None for row in rows] for is_slow in (False, True)
        )
        about = "The median time from a step's start to its first backward pass, before a rank waits for any other."
        bars = ("until backward", BLUE, usual), ("a slow rank", VERMILION, slow)
        yield series(
            "Ranks side by side.", about, [row["rank"] for row in rows], "time", *bars, stacked=True, axis="rank"
        )
