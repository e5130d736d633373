"""One run's steps, and what was slow in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from torchflops.analysis.metrics.meter.steps import MeteredSteps, job_steps
from torchflops.analysis.metrics.meter.stragglers import SideBySide, Straggler
from torchflops.analysis.metrics.meter.stretches import Slowness, find_slowness
from torchflops.columns import Floats, Rows, indices

_EARLY_STEPS = 10
"""A meter may have no count for the first few."""


@dataclass(frozen=True)
class JudgedRun:
    number: int
    world_size: int
    ranks: dict[int, MeteredSteps]

    @cached_property
    def _joined(self) -> tuple[MeteredSteps, list[Rows]]:
        return job_steps(list(self.ranks.values()))

    @property
    def steps(self) -> MeteredSteps:
        return self._joined[0]

    @cached_property
    def stage(self) -> str | None:
        """The one that is judged: training, or else the longest. Each stage has a usual rate of its own."""
        stages = self.steps.stage.distinct()
        longest = stages.values[int(np.argmax(np.bincount(stages.codes, self.steps.step_us)))]
        return "train" if "train" in stages.values else longest

    @cached_property
    def judged(self) -> Rows:
        """The steps of that stage that have a FLOP rate."""
        return indices(self.steps.stage.isin(self.stage) & (self.steps.work > 0))

    @cached_property
    def slowness(self) -> Slowness | None:
        if not len(rows := self.judged):
            return None
        return find_slowness(self.steps.work[rows], self.steps.step_us[rows], self.steps.step[rows[0]] < _EARLY_STEPS)

    @property
    def spans(self) -> list[Rows]:
        """The warm-up, if there is one, and then each slow stretch."""
        found = self.slowness
        return [self.judged[span] for span in (found.warm_up, *found.stretches) if span] if found else []

    @property
    def ordinary(self) -> Rows:
        """The steps of that stage in which the job had its usual rate."""
        return self.judged[self.slowness.ordinary] if self.slowness else indices(self.steps.stage.isin(self.stage))

    def stragglers(self, steps: Rows) -> list[Straggler]:
        return self._side_by_side.stragglers(steps) if len(self.ranks) > 1 else []

    @cached_property
    def _side_by_side(self) -> SideBySide:
        def matrix(name: str) -> Floats:
            values = np.full((len(self.ranks), len(self.steps)), np.nan)
            for row, own, places in zip(values, self.ranks.values(), self._joined[1], strict=True):
                row[places] = getattr(own, name)
            return values

        return SideBySide(list(self.ranks), matrix("own_us"), matrix("step_us"), matrix("work"))


def joined(tables: Sequence[MeteredSteps]) -> MeteredSteps:
    return tables[0] if len(tables) == 1 else MeteredSteps.concat(tables)
