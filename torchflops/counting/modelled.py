"""Puts counters on the kernels of a recording of the same script. The two profilers cannot share a run."""

import re
import subprocess
import tempfile
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from torchflops.analysis.kernels import signature
from torchflops.columns import Table, indices
from torchflops.counting.ncu import Filter
from torchflops.errors import TorchflopsError, counted
from torchflops.sources import read_trace
from torchflops.trace import Trace


def is_python(command: list[str]) -> bool:
    has_program = len(command) > 1 and (command[1] == "-m" or not command[1].startswith("-"))
    return has_program and bool(re.fullmatch(r"python[\d.]*", Path(command[0]).name))


def recording_of(command: list[str]) -> Trace:
    with tempfile.TemporaryDirectory(prefix="torchflops-") as folder:
        subprocess.run([command[0], "-m", "torchflops", "record", "--quiet", "-o", folder, *command[1:]])
        if not (written := list(Path(folder).glob("*.parquet"))):
            raise TorchflopsError(f"--model could not record the script; is torchflops installed for {command[0]}?")
        return read_trace(written[0])


def with_counters(recording: Trace, counts: Trace, only: Filter) -> Trace:
    """Kernels are paired in launch order, and only where their name, grid and block agree."""
    events = recording.events
    rows = indices(events.category.isin("kernel") & events.name.test(re.compile(only.pattern).match))
    rows = rows[np.lexsort((events.start_ns[rows], events.correlation[rows]))][only.skip :][: 2 * len(counts.events)]
    matcher = SequenceMatcher(None, _identities(events[rows]), _identities(counts.events), autojunk=False)
    pairs = np.array(
        [(a + i, b + i) for a, b, size in matcher.get_matching_blocks() for i in range(size)], np.int64
    ).reshape(-1, 2)
    notes = [*recording.metadata.notes, *counts.metadata.notes]
    if unpaired := len(counts.events) - len(pairs):
        notes.append(f"{counted(unpaired, 'counted launch', 'counted launches')} had no twin in the recorded run.")
    strays = counts.events[np.setdiff1d(np.arange(len(counts.events)), pairs[:, 1])]
    paired = events.assign(
        attributes=events.attributes.replace(rows[pairs[:, 0]], counts.events.attributes[pairs[:, 1]])
    )
    metadata = replace(recording.metadata, source="ncu", notes=notes, complete=not notes, events=None)
    return Trace(Table.concat([paired, strays.assign(correlation=np.full(len(strays), -1))]), metadata)


def _identities(kernels: Table) -> list[tuple[str, str, str]]:
    """The two tools write namespaces and template arguments differently."""
    functions = kernels.name.map(lambda name: signature(name).partition("<")[0].rpartition("::")[2])
    return list(zip(functions.tolist(), kernels.grid.tolist(), kernels.block.tolist(), strict=True))
