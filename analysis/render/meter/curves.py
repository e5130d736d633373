"""A metered run's MFU, in few enough bins to draw."""

from collections.abc import Callable
from math import log10
from typing import NamedTuple

import numpy as np

from torchflops.analysis.metrics.meter.steps import MeteredSteps
from torchflops.analysis.metrics.meter.verdict import JudgedRun
from torchflops.analysis.reports.meter.records import MeterSummary
from torchflops.columns import Floats, Rows, indices

_BINS = 600


class Measure(NamedTuple):
    name: str
    unit: str
    of: Callable[[MeteredSteps], Floats]


def measure_of(summary: MeterSummary) -> Measure:
    stage = summary["stages"][0]
    if stage["mfu_pct"] is not None and 2 * sum(stage["unrated"].values()) <= stage["steps"]:
        return Measure("MFU", f"MFU{', at most' * bool(stage['mfu_bound'])} (%)", lambda steps: steps.mfu_pct)
    if stage["tflops"]:
        power = int(np.clip(log10(stage["tflops"]) // 3, -3, 2))
        return Measure("FLOP/s", f"{'kMGTPE'[power + 3]}FLOP/s", lambda steps: steps.tflops / 1000.0**power)
    return Measure("Pace", "steps/s", lambda steps: 1e6 / np.where(steps.step_us > 0, steps.step_us, np.nan))


class Bins(NamedTuple):
    firsts: Rows
    last: int
    """With `firsts`: among the run's steps."""
    means: Floats
    lows: Floats
    highs: Floats


def binned(run: JudgedRun, stage: str | None, measure: Measure, summary: MeterSummary) -> Bins | None:
    """Bins are equally long, and a bin's mean is its work over its time."""
    values, time_us = measure.of(run.steps), run.steps.step_us
    if not len(rows := indices(run.steps.stage.isin(stage) & np.isfinite(values))):
        return None
    starts = np.linspace(0, time_us.sum(), 1 + int(_BINS * time_us.sum() / (summary["time_us"] or 1)), endpoint=False)
    firsts = np.unique(np.searchsorted((np.cumsum(time_us) - time_us)[rows], starts).clip(max=len(rows) - 1))
    own, weights = values[rows], time_us[rows]
    means = np.add.reduceat(own * weights, firsts) / np.add.reduceat(weights, firsts)
    return Bins(rows[firsts], rows[-1], means, np.minimum.reduceat(own, firsts), np.maximum.reduceat(own, firsts))
