"""Many traces as one job: each file reduces to a summary, on this machine's cores or on a Dask cluster."""

import glob
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torchflops.analysis.formulas.registry import DECLARED, Formula
from torchflops.analysis.hardware import Hardware
from torchflops.analysis.summary import Analysis, Selection, Summary
from torchflops.columns import Coded
from torchflops.errors import ForeignFileError, TorchflopsError, counted
from torchflops.parallel import available_workers, ordered_map
from torchflops.sources import Progress, is_url, read_trace

_SUFFIXES = (".parquet", ".json", ".json.gz")
_MERGE_EVERY = 64
_TASKS_IN_FLIGHT = 256


def trace_files(source: str) -> list[str] | None:
    """The traces in a folder, a glob or a URL of either; None if `source` is one file."""
    if is_url(source):
        import fsspec

        try:
            system, location = fsspec.url_to_fs(source)
            if system.isfile(location):
                return None
            listed = system.ls(location, detail=False) if system.isdir(location) else system.glob(location)
        except (ImportError, OSError, ValueError) as error:
            raise TorchflopsError(f"cannot read {source}: {error}") from error
        names = [system.unstrip_protocol(name) for name in listed]
    elif os.path.isdir(source):
        names = glob.glob(os.path.join(glob.escape(source), "*"))
    elif os.path.exists(source) or not glob.has_magic(source):
        return None
    else:
        names = glob.glob(source)
    if not (names := [name for name in names if name.endswith(_SUFFIXES)]):
        raise TorchflopsError(f"no trace ({', '.join(_SUFFIXES)}) found in {source}")
    return sorted(names, key=lambda name: (len(name), name))


@dataclass(frozen=True)
class Job:
    summary: Summary
    notes: list[str]
    gap: str | None
    """Why this is not one whole job."""
    foreign: tuple[str, ...] = ()
    """Files in the folder that are no traces at all, such as an earlier report."""


@dataclass(frozen=True)
class _Unreadable:
    reason: str
    is_foreign: bool


@dataclass
class _Run:
    files: dict[object, str] = field(default_factory=dict)
    summaries: list[Summary] = field(default_factory=list)
    began_ns: int = 0
    command_id: str | None = None


def summarize_job(
    files: Sequence[str],
    hardware: Hardware | None,
    selection: Selection,
    scheduler: str | None,
    progress: Progress | None,
) -> Job:
    task = partial(_summarize, hardware=hardware, selection=selection)
    results = _on_cluster(task, files, scheduler) if scheduler else ordered_map(task, files, available_workers(), few=1)
    runs: dict[tuple[str | None, int | None], _Run] = {}
    notes, foreign = [], list[str]()
    for done, (name, result) in enumerate(zip(files, results, strict=True), 1):
        if progress:
            progress(done, len(files))
        if isinstance(result, _Unreadable):
            notes.append(f"Left out, unreadable: {result.reason}")
            foreign += [name] * result.is_foreign
            continue
        process = result.processes[0]
        rank, world = process.metadata.rank, process.metadata.world_size
        if world == 1 and process.metadata.command_id:  # it may have relatives, with no ranks to tell them apart
            rank = world = None
        run = runs.setdefault((process.metadata.run_id, world), _Run(command_id=process.metadata.command_id))
        # Without a rank, a file is known by its content: a trace may lie beside its own Parquet.
        identity = (process.began_ns, process.busy_ns) if rank is None else rank
        if (earlier := run.files.setdefault(identity, name)) != name:
            notes.append(
                f"Left out, a duplicate of {'the run' if rank is None else f'rank {rank}'} in {earlier}: {name}"
            )
            continue
        if rank is None:
            process.metadata.rank = len(run.files) - 1
            result = replace(result, ranks=result.ranks.assign(rank=Coded.full(len(result.ranks), len(run.files) - 1)))
        run.began_ns = max(run.began_ns, process.began_ns)
        run.summaries.append(result)
        if len(run.summaries) > _MERGE_EVERY:
            run.summaries[:] = [Summary.merged(run.summaries)]
    if not runs:
        raise TorchflopsError(notes[0].removeprefix("Left out, unreadable: "))
    return replace(_chosen(runs, notes), foreign=tuple(foreign))


def _chosen(runs: dict[tuple[str | None, int | None], _Run], notes: list[str]) -> Job:
    """A run with all its ranks, or else the fullest; of equals, the latest."""
    with_ranks = {run.command_id for (_, world), run in runs.items() if world}

    def fullness(key: tuple[str | None, int | None]) -> float:
        run, world = runs[key], key[1]
        return len(run.files) / world if world else bool(run.command_id and run.command_id not in with_ranks)

    key = max(runs, key=lambda key: (fullness(key), runs[key].began_ns))
    run, world = runs.pop(key), key[1]
    for other in runs.values():
        is_relative = run.command_id and other.command_id == run.command_id
        why = "not one of the job's ranks" if is_relative else "from another run"
        notes += [f"Left out, {why}: {name}" for name in other.files.values()]
    summary = Summary.merged(run.summaries)
    if not world and run.command_id and _lived_together(summary):
        world = len(run.files)
        for process in summary.processes:
            process.metadata.world_size = world
        return Job(summary, notes, None)
    gap = None
    if world and (missing := sorted(rank for rank in range(min(world, 2**20)) if rank not in run.files)):
        gap = f"only {len(run.files)} of {world} ranks are here"
        notes.insert(
            0, f"Partial job: {gap}; missing {'rank' if len(missing) == 1 else 'ranks'} {number_ranges(missing)}."
        )
    elif not world and len(run.files) > 1:
        gap = "the files do not say that they ran together"
        notes.insert(
            0,
            f"These {counted(len(run.files), 'file')} have no ranks, so they are summed as separate runs, "
            "numbered in order.",
        )
    return Job(summary, notes, gap)


def _lived_together(summary: Summary) -> bool:
    starts, ends = zip(*(process.metadata.alive_s or (0, 0) for process in summary.processes), strict=True)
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


def _summarize(
    path: str, hardware: Hardware | None, selection: Selection, formulas: dict[str, Formula] | None = None
) -> Summary | _Unreadable:
    if formulas is not None and formulas.keys() | DECLARED.keys():  # a cluster's workers outlive their clients
        DECLARED.update(formulas)
        for name in DECLARED.keys() - formulas.keys():
            DECLARED.pop(name, None)
    try:
        trace = read_trace(path, parallel=False)
    except TorchflopsError as error:
        return _Unreadable(str(error), isinstance(error, ForeignFileError))
    return Analysis(trace, path, hardware).summary(selection)


def _on_cluster(task: Any, files: Sequence[str], scheduler: str) -> Iterator[Summary | _Unreadable]:
    try:
        from distributed import Client
    except ImportError:
        raise TorchflopsError('--scheduler needs Dask: install torchflops with its extra, ".[dask]"') from None
    try:
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TorchflopsError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from error
    task = partial(task, formulas=dict(DECLARED))
    paths = [name if is_url(name) else os.path.abspath(name) for name in files]
    with client:
        running: deque[Any] = deque()
        for first in range(0, len(paths), _MERGE_EVERY):
            running.append(client.map(task, paths[first : first + _MERGE_EVERY], pure=False, key="summarize"))
            if len(running) * _MERGE_EVERY > _TASKS_IN_FLIGHT:
                yield from client.gather(running.popleft())
        while running:
            yield from client.gather(running.popleft())
