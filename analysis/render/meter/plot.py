"""MFU over time. Runs follow one another without the pauses between them."""

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchflops.analysis.metrics.meter.verdict import JudgedRun
from torchflops.analysis.render import palette
from torchflops.analysis.render.meter.curves import Measure, binned, measure_of
from torchflops.analysis.render.meter.layout import heading, step_range
from torchflops.analysis.render.palette import GREY
from torchflops.analysis.render.plots import SETTINGS, Picture
from torchflops.analysis.reports.formatting import time_unit
from torchflops.analysis.reports.meter.records import MeterSummary, Stretch
from torchflops.analysis.reports.meter.results import MeterResults
from torchflops.columns import Floats
from torchflops.errors import printable

_MOST_SHADED, _MOST_NAMED = 100, 3
_LINE, _SLOW = palette.BLUE, palette.VERMILION
_OTHER_STAGES = ((palette.GREEN, "o"), (palette.PINK, "s"), (palette.ORANGE, "^"), ("#000000", "D"))


def draw(results: MeterResults) -> Figure:
    summary = results.summary
    measure, (unit, unit_us) = measure_of(summary), time_unit(summary["time_us"])
    with matplotlib.rc_context(SETTINGS):
        figure = Picture(figsize=(8, 4.2), dpi=130, layout="constrained")
        axes = figure.add_subplot()
        start, shaded = 0.0, []
        for run in results.runs:
            edges = start + np.concatenate([[0], np.cumsum(run.steps.step_us)]) / unit_us
            if run is not results.runs[0]:
                axes.axvline(start, color="black", linewidth=0.8, linestyle=":", label="restart")
            _curves(axes, run, edges, measure, summary)
            found = [each for each in summary["warm_ups"] + summary["slow_stretches"] if each["run"] == run.number]
            shaded += [(each, edges[rows[0]], edges[rows[-1] + 1]) for each, rows in zip(found, run.spans, strict=True)]
            start = edges[-1]
        axes.set(xlim=(0, start or 1), ylim=(0, 1.2 * axes.get_ylim()[1]))
        _shade(axes, shaded)
        axes.set(xlabel=f"metered time ({unit})", ylabel=measure.unit)
        axes.set_title(f"{measure.name} over time: {heading(summary)}", loc="left", fontweight="bold", fontsize=10)
        axes.grid()
        legend = {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=7, frameon=False, fontsize=8)
    return figure


def _curves(axes: Axes, run: JudgedRun, edges: Floats, measure: Measure, summary: MeterSummary) -> None:
    """A bin's band keeps a single stall in sight."""
    for index, stage in enumerate(each["stage"] for each in summary["stages"]):
        if not (bins := binned(run, stage, measure, summary)):
            continue
        bounds, label = np.append(edges[bins.firsts], edges[bins.last + 1]), printable(stage or "steps")[:20]
        if index:
            colour, marker = _OTHER_STAGES[(index - 1) % len(_OTHER_STAGES)]
            axes.plot(bounds[:-1], bins.means, marker, color=colour, markersize=3, label=label)
            continue
        axes.stairs(bins.means, bounds, baseline=None, color=_LINE, linewidth=1.2, label=label, zorder=3)
        if (bins.lows < bins.highs).any():
            axes.stairs(
                bins.highs,
                bounds,
                baseline=bins.lows,
                fill=True,
                color=_LINE,
                alpha=0.2,
                label="slowest to fastest step",
            )


def _shade(axes: Axes, stretches: list[tuple[Stretch, float, float]]) -> None:
    named, slow = 0, "slow stretch" + f" (the worst {_MOST_SHADED})" * (len(stretches) > _MOST_SHADED)
    for stretch, left, right in sorted(stretches, key=lambda each: -each[0]["lost_us"])[:_MOST_SHADED]:
        is_slow = stretch["kind"] == "slow"
        label = slow if is_slow else "warm-up"
        axes.axvspan(left, right, color=_SLOW if is_slow else GREY, alpha=0.18, linewidth=0.5, label=label)
        if is_slow and named < _MOST_NAMED:
            text = step_range(stretch) + (f", rank {stretch['slow_ranks'][:20]}" if stretch["slow_ranks"] else "")
            on_the_left = left < axes.get_xlim()[1] * 0.7
            axes.text(
                left if on_the_left else right,
                0.96 - 0.05 * named,
                f" {text} ",
                transform=axes.get_xaxis_transform(),
                ha="left" if on_the_left else "right",
                color=_SLOW,
                fontsize=8,
            )
            named += 1
