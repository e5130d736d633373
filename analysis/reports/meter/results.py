"""All that can be shown of a metered job. Its renderers take this."""

from functools import cached_property

import numpy as np

from torchflops.analysis.metrics.job import number_ranges
from torchflops.analysis.metrics.meter.runs import MeteredJob
from torchflops.analysis.metrics.meter.steps import rank_steps
from torchflops.analysis.metrics.meter.verdict import JudgedRun
from torchflops.analysis.reports.meter.records import MeterSummary
from torchflops.analysis.reports.meter.summary import summary_of
from torchflops.errors import TorchflopsError


class MeterResults:
    def __init__(self, job: MeteredJob, peak: float | None, steps: frozenset[int]) -> None:
        """`peak` is one rank's, in place of the files'. With no `steps`, all are taken."""
        self.job, self._peak = job, peak
        self.runs: list[JudgedRun] = []
        wanted = np.fromiter(steps, np.int64)
        for number, run in enumerate(job.runs):
            ranks = {rank: rank_steps(rows, peak) for rank, rows in run.ranks.items()}
            if steps:
                ranks = {rank: kept for rank, own in ranks.items() if len(kept := own[np.isin(own.step, wanted)])}
            if ranks:
                self.runs.append(JudgedRun(number, run.world_size, ranks))
        if not self.runs:
            last = max(rows.step[-1] for run in job.runs for rows in run.ranks.values())
            raise TorchflopsError(f"the meter has no step {number_ranges(sorted(steps))}; its highest is {last:.0f}")

    def narrowed(self, steps: frozenset[int]) -> "MeterResults":
        return MeterResults(self.job, self._peak, steps) if steps else self

    @cached_property
    def summary(self) -> MeterSummary:
        return summary_of(self.job, self.runs)
