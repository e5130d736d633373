"""A run reduced to what two runs can be compared on, or one be projected from."""

from typing import NamedTuple

from torchflops.analysis.metrics.digest import Selection
from torchflops.analysis.reports.results import Results


class Typical(NamedTuple):
    results: Results
    """Of the chosen steps alone."""
    parts: int
    """What its amounts are divided by, to give those of one step on one device."""


def typical_step(run: Results) -> Typical:
    """The steps of the first stage, or the whole run if it has none."""
    if not (typical := run.summary["steps"]):
        return Typical(run, 1)
    rows = [row for row in run.steps if row["stage"] == typical["stage"]]
    rows = [row for row in rows if row["unprofiled_step_us"]] or rows
    if sum(row["launches"] for row in rows) < run.ledger.launches.sum():
        run = run.narrowed(Selection.of([row["step"] for row in rows], None))
    return Typical(run, sum(row["devices"] for row in rows))
