"""Puts counters on the kernels of a recording of the same script. The two profilers cannot share a run."""

import re
import subprocess
import tempfile
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from torchflops.analysis.devices.kernels import signature
from torchflops.columns import indices
from torchflops.counting.ncu import Filter
from torchflops.errors import TorchflopsError, plural
from torchflops.readers.opening import read_traces
from torchflops.trace import Trace
from torchflops.trace.events import Events
from torchflops.trace.metadata import COUNTED_PROFILE


def is_python(command: list[str]) -> bool:
    has_program = len(command) > 1 and (command[1] == "-m" or not command[1].startswith("-"))
    return has_program and bool(re.fullmatch(r"python[\d.]*", Path(command[0]).name))


def recording_of(command: list[str]) -> Trace:
    with tempfile.TemporaryDirectory(prefix="torchflops-") as folder:
        subprocess.run([command[0], "-m", "torchflops", "record", "--quiet", "-o", folder, *command[1:]])
        if not (written := list(Path(folder).glob("*.parquet"))):
            raise TorchflopsError(f"--model could not record the script; is torchflops installed for {command[0]}?")
        return read_traces(written[0])[0]


def with_counters(recording: Trace, counts: Trace, only: Filter) -> Trace:
    """Kernels are paired in launch order, and only where their name, grid and block agree."""
    events = recording.events
    rows = indices(events.category.isin("kernel") & events.name.test(re.compile(only.pattern).match))
    rows = rows[np.lexsort((events.start_ns[rows], events.correlation[rows]))][only.skip :][: 2 * len(counts.events)]
    recorded, measured = _identities(events[rows]), _identities(counts.events)
    pairs = [
        (one, other)
        for kind, *bounds in SequenceMatcher(None, recorded, measured, autojunk=False).get_opcodes()
        for one, other in zip(range(*bounds[:2]), range(*bounds[2:]), strict=False)
        # Kineto leaves the longest names mangled.
        if kind == "equal" or (measured[other][0] in recorded[one][0] and measured[other][1:] == recorded[one][1:])
    ]
    twins, readings = np.array(pairs, np.int64).reshape(-1, 2).T
    notes = [*recording.metadata.notes, *counts.metadata.notes]
    if unpaired := len(measured) - len(pairs):
        notes.append(f"Left out: {plural(unpaired, 'counted launch', 'counted launches')} that the recorded run lacks.")
    attributes = events.attributes.replace(rows[twins], counts.events.attributes[readings])
    metadata = replace(
        recording.metadata, source="ncu", observed=COUNTED_PROFILE, notes=notes, complete=not notes, events=None
    )
    return Trace(events.assign(attributes=attributes), metadata)


def _identities(kernels: Events) -> list[tuple[str, str | None, str | None]]:
    """The two tools write namespaces and template arguments differently."""
    functions = kernels.name.map(lambda name: signature(name).partition("<")[0].rpartition("::")[2])
    return list(zip(functions.tolist(), kernels.grid.tolist(), kernels.block.tolist(), strict=True))
