"""Sorts the rows of a job's files into runs: each start of the program appends to every rank's file."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from torchflops.analysis.metrics.job import number_ranges
from torchflops.columns import Groups, indices
from torchflops.errors import TorchflopsError, plural
from torchflops.readers.meter.listing import ranks_beside
from torchflops.readers.meter.rows import MeterRows, read_rows
from torchflops.readers.opened import Progress

_MOST_RANKS = 2**20


@dataclass(frozen=True)
class Run:
    ranks: dict[int, MeterRows]
    world_size: int

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(min(self.world_size, _MOST_RANKS)) if rank not in self.ranks]


@dataclass(frozen=True)
class MeteredJob:
    runs: list[Run]
    """The earliest first."""
    notes: list[str]


def read_job(files: Sequence[str], progress: Progress | None) -> MeteredJob:
    notes = []
    found: dict[tuple[float, ...], tuple[str, MeterRows]] = {}
    cut_files = {}
    for done, name in enumerate(files, 1):
        rows, cut = read_rows(name, progress if len(files) == 1 else None)
        if progress and len(files) > 1:
            progress(done, len(files))
        if cut:
            cut_files[name] = cut
        for part in _parts(rows) if rows else ():
            earlier, kept = found.setdefault((part.rank[0], part.time[0], part.step_us[0], len(part)), (name, part))
            if kept is not part:
                notes.append(f"Left out, a duplicate of steps in {earlier}: {name}")
    if not found:
        raise TorchflopsError(f"{files[0]} holds no whole step yet")
    runs = _runs([part for _, part in found.values()])
    if cut_files:
        where = next(iter(cut_files)) if len(cut_files) == 1 else plural(len(cut_files), "file")
        notes.append(f"Skipped {plural(sum(cut_files.values()), 'line')} cut short, as by a kill, in {where}.")
    if len(files) == 1 and (beside := ranks_beside(files[0])):
        notes.append(f"Left out, a job's files beside {files[0]}, such as {beside[0]}: name those to analyse the job.")
    return MeteredJob(runs, list(dict.fromkeys([*_partial(runs), *notes])))


def _parts(rows: MeterRows) -> Iterator[MeterRows]:
    """Each is one rank's share of one run."""
    one_rank = (rows.rank == rows.rank[0]).all()
    for own in [rows] if one_rank else map(rows.__getitem__, Groups.of(rows.rank.astype(int)).rows()):
        if np.count_nonzero(np.diff(own.time) < 0) > len(own) / 4:  # sorted by something else in a spreadsheet
            own = own[np.lexsort((~own.stage.isin("eval"), own.step, own.time))]
        advance = np.diff(own.step)
        restarts = (advance < 0) | ((advance == 0) & ~own.stage.isin("eval")[:-1]) | (np.diff(own.world_size) != 0)
        yield from (own[start:end] for start, end in pairwise([0, *indices(restarts) + 1, len(own)]))


def _runs(parts: list[MeterRows]) -> list[Run]:
    """Hosts' clocks may disagree, so they decide only where some rank has fewer runs than another."""
    by_world: defaultdict[int, defaultdict[int, list[MeterRows]]] = defaultdict(lambda: defaultdict(list))
    for part in sorted(parts, key=_began):
        by_world[int(part.world_size[0])][int(part.rank[0])].append(part)
    runs = []
    for world, by_rank in by_world.items():
        fullest = max(by_rank.values(), key=len)
        together: list[dict[int, MeterRows]] = [{} for _ in fullest]
        for rank, own in sorted(by_rank.items()):
            free = list(range(len(fullest)))
            for part in own:
                distances = (
                    [abs(_began(fullest[run]) - _began(part)) for run in free] if len(own) < len(fullest) else [0]
                )
                together[free.pop(int(np.argmin(distances)))][rank] = part
        runs += [Run(ranks, world) for ranks in together]
    return sorted(runs, key=lambda run: min(map(_began, run.ranks.values())))


def _began(part: MeterRows) -> float:
    return part.time[0] - part.step_us[0] / 1e6


def _partial(runs: list[Run]) -> Iterator[str]:
    lacking: defaultdict[str, list[int]] = defaultdict(list)
    for number, run in enumerate(runs):
        if missing := run.missing:
            lacking[
                f"only {len(run.ranks)} of {run.world_size} ranks are here; "
                f"missing {'rank' if len(missing) == 1 else 'ranks'} {number_ranges(missing)}"
            ].append(number)
    for text, numbers in lacking.items():
        where = f" in run {number_ranges(numbers)}" if len(numbers) < len(runs) else ""
        yield f"Partial job{where}: {text}. The figures are those of the ranks that are here."
