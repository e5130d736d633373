"""Many traces as one job: each file reduces to a digest, on this machine's cores or on a Dask cluster."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from torchflops.analysis.metrics.analysis import Analysis, Assumptions
from torchflops.analysis.metrics.cluster import on_cluster
from torchflops.analysis.metrics.digest import Digest, Process, Selection
from torchflops.columns import Coded
from torchflops.errors import ForeignFileError, TorchflopsError, plural
from torchflops.parallel import available_workers, ordered_map
from torchflops.readers.opened import Progress
from torchflops.readers.opening import read_traces

_MERGE_EVERY = 64
# How far apart two ranks' windows may lie.
_ON_ONE_CLOCK_NS, _ON_TWO_CLOCKS_NS = 10 * 10**9, 1800 * 10**9


@dataclass(frozen=True)
class Job:
    digest: Digest
    notes: list[str]
    incomplete: str | None
    """Why this is not one whole job."""
    foreign: tuple[str, ...] = ()
    """Files in the folder that are no traces at all, such as an earlier report."""


@dataclass(frozen=True)
class _Unreadable:
    reason: str
    is_foreign: bool


@dataclass
class _Run:
    first: Process
    world: int | None
    files: dict[object, str] = field(default_factory=dict)
    digests: list[Digest] = field(default_factory=list)
    first_ns: dict[object, int] = field(default_factory=dict)
    began_ns: int = 2**63
    ended_ns: int = 0

    @property
    def command_id(self) -> str | None:
        return self.first.metadata.command_id

    def holds(self, process: Process, world: int | None) -> bool:
        """By the launcher's id. Ranks without one must agree in their time and their steps."""
        first = self.first
        if (first.metadata.run_id, self.world) != (process.metadata.run_id, world):
            return False
        if first.metadata.run_id or self.command_id or not world:
            return True
        shares_a_clock = first.metadata.host and first.metadata.host == process.metadata.host
        is_same_rank = process.metadata.rank in self.files
        apart_ns = max(self.began_ns - process.ended_ns, process.began_ns - self.ended_ns)
        if apart_ns > (0 if is_same_rank else _ON_ONE_CLOCK_NS if shares_a_clock else _ON_TWO_CLOCKS_NS):
            return False
        return not (first.all_steps and process.all_steps and first.all_steps.isdisjoint(process.all_steps))


def digest_job(
    files: Sequence[str],
    assumptions: Assumptions,
    selection: Selection,
    scheduler: str | None,
    progress: Progress | None,
) -> Job:
    task = partial(_digests, assumptions=assumptions, selection=selection)
    results = on_cluster(task, files, scheduler) if scheduler else ordered_map(task, files, available_workers(), few=1)

    def named() -> Iterator[tuple[str, Digest | _Unreadable]]:
        for done, (name, own) in enumerate(zip(files, results, strict=True), 1):
            if progress:
                progress(done, len(files))
            yield from ((name, each) for each in own)

    return job_of(named())


def job_of(processes: Iterable[tuple[str, Digest | _Unreadable]]) -> Job:
    """Each comes with its file's name."""
    runs, notes, foreign = list[_Run](), list[str](), list[str]()
    for name, result in processes:
        if isinstance(result, _Unreadable):
            notes.append(f"Left out, unreadable: {result.reason}")
            foreign += [name] * result.is_foreign
            continue
        process = result.processes[0]
        rank, world = process.metadata.rank, process.metadata.world_size
        if world == 1 and process.metadata.command_id:  # it may have relatives, with no ranks to tell them apart
            rank = world = None
        if not (run := next((each for each in runs if each.holds(process, world)), None)):
            runs.append(run := _Run(process, world))
        # Without a rank, a file is known by its content: a trace may lie beside its own Parquet.
        identity = (process.began_ns, process.busy_ns) if rank is None else rank
        if (earlier := run.files.setdefault(identity, name)) != name:
            is_later_job = rank is not None and run.command_id and process.began_ns > run.first_ns[rank]
            twin = "the run" if rank is None else f"rank {rank}"
            why = "from a later job of the same command" if is_later_job else f"a duplicate of {twin} in {earlier}"
            notes.append(f"Left out, {why}: {name}")
            continue
        if rank is None:
            process.metadata.rank = len(run.files) - 1
            result = replace(result, ranks=result.ranks.assign(rank=Coded.full(len(result.ranks), len(run.files) - 1)))
        run.first_ns[identity] = process.began_ns
        run.began_ns, run.ended_ns = min(run.began_ns, process.began_ns), max(run.ended_ns, process.ended_ns)
        run.digests.append(result)
        if len(run.digests) > _MERGE_EVERY:
            run.digests[:] = [Digest.merged(run.digests)]
    if not runs:
        raise TorchflopsError(notes[0].removeprefix("Left out, unreadable: "))
    return replace(_chosen(runs, notes), foreign=tuple(foreign))


def _chosen(runs: list[_Run], notes: list[str]) -> Job:
    """A run with all its ranks, or else the fullest; of equals, the latest."""
    with_ranks = {run.command_id for run in runs if run.world}

    def fullness(run: _Run) -> float:
        return len(run.files) / run.world if run.world else bool(run.command_id and run.command_id not in with_ranks)

    run = max(runs, key=lambda run: (fullness(run), max(run.first_ns.values())))
    world = run.world
    for other in (each for each in runs if each is not run):
        is_relative = run.command_id and other.command_id == run.command_id
        why = "not one of the job's ranks" if is_relative else "from another run"
        notes += [f"Left out, {why}: {name}" for name in other.files.values()]
    digest = Digest.merged(run.digests)
    if not world and run.command_id:
        world = len(run.files) if _lived_together(digest) else None
        for process in digest.processes:
            process.metadata.world_size = world
        if world:
            return Job(digest, notes, None)
    incomplete = None
    if world and (missing := sorted(rank for rank in range(min(world, 2**20)) if rank not in run.files)):
        incomplete = f"only {len(run.files)} of {world} ranks are here"
        notes.insert(
            0,
            f"Partial job: {incomplete}; missing {'rank' if len(missing) == 1 else 'ranks'} {number_ranges(missing)}.",
        )
    elif not world and len(run.files) > 1:
        incomplete = "the files do not say that they ran together"
        notes.insert(
            0,
            f"These {plural(len(run.files), 'file')} have no ranks, so they are summed as separate runs, "
            "numbered in order.",
        )
    return Job(digest, notes, incomplete)


def _lived_together(digest: Digest) -> bool:
    starts, ends = zip(*(process.metadata.alive_s or (0, 0) for process in digest.processes), strict=True)
    return max(starts) < min(ends)


def number_ranges(numbers: Sequence[int]) -> str:
    """`0-3, 7` for sorted numbers."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and number == ranges[-1][-1] + 1:
            ranges[-1][1:] = [number]
        else:
            ranges.append([number])
    return ", ".join("-".join(map(str, each)) for each in ranges)


def _digests(path: str, assumptions: Assumptions, selection: Selection) -> Sequence[Digest | _Unreadable]:
    try:
        traces = read_traces(path, parallel=False)
    except TorchflopsError as error:
        return [_Unreadable(str(error), isinstance(error, ForeignFileError))]
    return [Analysis(trace, path, assumptions).digest(selection) for trace in traces]
