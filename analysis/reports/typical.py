"""A run reduced to what two runs can be compared on, or one be projected from."""

from typing import NamedTuple

from torchflops.analysis.metrics.digest import Selection
from torchflops.analysis.metrics.utilisation import StepRow
from torchflops.analysis.reports.results import Results
from torchflops.trace.metadata import StepTiming


class Typical(NamedTuple):
    results: Results
    """Of the chosen steps alone."""
    parts: int
    """What its amounts are divided by, to give those of one step on one device."""


def typical_step(run: Results) -> Typical:
    """The steps of the first stage, or the whole run if it has none."""
    if not (rows := of_first_stage(run)):
        return Typical(run, 1)
    rows = [row for row in rows if row["unprofiled_step_us"]] or rows
    if sum(row["launches"] for row in rows) < run.ledger.launches.sum():
        run = run.narrowed(Selection.of([row["step"] for row in rows], None))
    return Typical(run, sum(row["devices"] for row in rows))


def timed_alike(run: Results) -> list[StepTiming]:
    """The first process's steps around the window that did the same as the first stage's steps in it."""
    timings = run.job.digest.processes[0].metadata.steps
    numbers = {row["step"] for row in of_first_stage(run)}
    kinds = {(each.work, each.load) for each in timings if each.step in numbers and not each.evaluation}
    return [each for each in timings if each.unprofiled_ns and (each.work, each.load) in kinds]


def of_first_stage(run: Results) -> list[StepRow]:
    return [row for row in run.steps if row["stage"] == run.summary["stages"][0]["stage"]]
