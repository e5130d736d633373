"""What a report is about."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from torchflops.analysis.join.tables import Launches, Ledger
from torchflops.analysis.metrics.collectives import Exchanges, with_waits
from torchflops.analysis.metrics.digest import Process, Selection
from torchflops.analysis.metrics.job import Job, number_ranges
from torchflops.analysis.metrics.mfu import ReferencePeak
from torchflops.analysis.metrics.sources import Source
from torchflops.analysis.metrics.utilisation import StepRow, step_rows
from torchflops.errors import TorchflopsError


@dataclass(frozen=True)
class Subject:
    """A job, of one trace or many, narrowed to the chosen steps and labels."""

    source: Source
    selection: Selection
    reference: ReferencePeak
    job: Job

    @classmethod
    def of(cls, source: Source, selection: Selection, reference: ReferencePeak) -> Self:
        job = source.job(selection)
        _check(selection, job.digest.processes)
        return cls(source, selection, reference, job)

    def narrowed(self, asked: Selection) -> Self:
        selection = Selection(asked.steps or self.selection.steps, asked.labels or self.selection.labels)
        return self if selection == self.selection else self.of(self.source, selection, self.reference)

    def launches(self) -> Iterator[Launches]:
        return self.source.launches(self.job, self.selection)

    @property
    def ledger(self) -> Ledger:
        return self.job.digest.ledger

    @cached_property
    def exchanges(self) -> Exchanges:
        return with_waits([(each.metadata.rank or 0, each.exchanges) for each in self.job.digest.processes])

    @property
    def steps(self) -> list[StepRow]:
        return step_rows(self.job.digest.processes, self.reference, self.job.incomplete)


def _check(selection: Selection, processes: list[Process]) -> None:
    steps = sorted({step for each in processes for step in each.all_steps})
    labels = sorted({label for each in processes for label in each.all_labels})
    if absent := sorted(selection.steps.difference(steps)):
        raise TorchflopsError(
            f"the trace has no step {number_ranges(absent)}; its steps: {number_ranges(steps) or 'none'}"
        )
    if unseen := selection.labels.difference(labels):
        known = ", ".join(map(repr, labels[:20])) + (", ..." if labels[20:] else "")
        raise TorchflopsError(f"nothing ran under the label {min(unseen)!r}; the trace's labels: {known or 'none'}")
