"""All that can be shown of a subject. The renderers take this."""

from functools import cached_property

from torchflops.analysis.metrics.job import number_ranges
from torchflops.analysis.reports.records import Summary
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.summary import summary_of
from torchflops.columns import Mask
from torchflops.trace.metadata import Observed


class Results(Subject):
    @property
    def observed(self) -> Observed:
        return self.job.digest.processes[0].metadata.observed

    @cached_property
    def notes(self) -> list[str]:
        by_note: dict[str, list[int]] = {}
        for process in (processes := self.job.digest.processes):
            for note in process.notes:
                by_note.setdefault(note, []).append(process.metadata.rank or 0)
        return self.job.notes + [
            note if len(processes) == 1 else f"Rank {number_ranges(sorted(ranks))}: {note}"
            for note, ranks in by_note.items()
        ]

    @property
    def summary(self) -> Summary:
        return self._summarised[0]

    @property
    def blamed_rows(self) -> list[Mask]:
        """Of the ledger, for each finding."""
        return self._summarised[1]

    @cached_property
    def _summarised(self) -> tuple[Summary, list[Mask]]:
        return summary_of(self, self.notes)
