"""One trace or many files, behind the same two questions."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

from torchflops.analysis.join.tables import Launches
from torchflops.analysis.metrics.analysis import Analysis, Assumptions
from torchflops.analysis.metrics.digest import Digest, Selection
from torchflops.analysis.metrics.job import Job, digest_job, job_of
from torchflops.columns import Coded
from torchflops.readers.opened import Progress
from torchflops.readers.opening import read_traces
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


class SharedFile:
    """Several processes in one file, which are numbered in order."""

    def __init__(self, traces: Sequence[Trace], name: str, assumptions: Assumptions) -> None:
        self._analyses = [Analysis(trace, name, assumptions) for trace in traces]

    def job(self, selection: Selection) -> Job:
        return job_of((each.name, _unnumbered(each.digest(selection))) for each in self._analyses)

    def launches(self, job: Job, selection: Selection) -> Iterator[Launches]:
        for rank, launches in enumerate(each.launches(selection) for each in self._analyses):
            yield launches.assign(rank=Coded.full(len(launches), rank))


def _unnumbered(digest: Digest) -> Digest:
    """`job_of` writes a rank into the metadata, which must not reach the trace."""
    return replace(digest, processes=[replace(each, metadata=copy(each.metadata)) for each in digest.processes])


@dataclass(frozen=True)
class ManyFiles:
    """Only digests are kept, so each question reads the files again."""

    files: Sequence[str]
    assumptions: Assumptions
    scheduler: str | None
    progress: Progress | None
    notes: Sequence[str]

    def job(self, selection: Selection) -> Job:
        job = digest_job(self.files, self.assumptions, selection, self.scheduler, self.progress)
        return replace(job, notes=[*job.notes, *self.notes])

    def launches(self, job: Job, selection: Selection) -> Iterator[Launches]:
        read = lru_cache(1)(read_traces)
        for process in job.digest.processes:
            (events,) = (each.events for each in read(process.name) if each.metadata.pid == process.metadata.pid)
            trace = Trace(events, process.metadata)
            yield Analysis(trace, process.name, self.assumptions).launches(selection)
