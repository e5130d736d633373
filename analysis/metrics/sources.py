"""One trace or many files, behind the same two questions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torchflops.analysis.join.tables import Launches
from torchflops.analysis.metrics.analysis import Analysis, Assumptions
from torchflops.analysis.metrics.digest import Selection
from torchflops.analysis.metrics.job import Job, digest_job
from torchflops.readers.opened import Progress
from torchflops.readers.opening import read_trace
from torchflops.trace import Trace


class Source(Protocol):
    def job(self, selection: Selection) -> Job: ...

    def launches(self, job: Job, selection: Selection) -> Iterator[Launches]:
        """Each process's launch table."""


class OneTrace:
    def __init__(self, trace: Trace, name: str, assumptions: Assumptions) -> None:
        self._analysis = Analysis(trace, name, assumptions)

    def job(self, selection: Selection) -> Job:
        rank, world = self._analysis.trace.metadata.rank, self._analysis.trace.metadata.world_size
        notes = [f"This is rank {rank} of {world}; analyse the folder for the whole job."] if (world or 1) > 1 else []
        return Job(self._analysis.digest(selection), notes, None)

    def launches(self, job: Job, selection: Selection) -> Iterator[Launches]:
        yield self._analysis.launches(selection)


@dataclass(frozen=True)
class ManyFiles:
    """Only digests are kept, so each question reads the files again."""

    files: Sequence[str]
    assumptions: Assumptions
    scheduler: str | None
    progress: Progress | None

    def job(self, selection: Selection) -> Job:
        return digest_job(self.files, self.assumptions, selection, self.scheduler, self.progress)

    def launches(self, job: Job, selection: Selection) -> Iterator[Launches]:
        for process in job.digest.processes:
            trace = Trace(read_trace(process.name).events, process.metadata)
            yield Analysis(trace, process.name, self.assumptions).launches(selection)
