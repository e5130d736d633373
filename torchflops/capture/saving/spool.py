"""What a recording leaves beside its output until the trace is written. This half runs inside the program."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchflops.capture.saving.details import details_of
from torchflops.errors import TorchflopsError

FACTS = "recording.facts"


@dataclass
class Period:
    """One run of the profiler, in NAME.json as torch exports it and NAME.details for what the export lacks."""

    name: str = ""
    only_a_capture: bool = False
    samples: list[dict[str, Any]] = field(default_factory=list)
    readings: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    cublas_log: list[str] = field(default_factory=list)


@dataclass
class Facts:
    """What the observers saw."""

    periods: list[Period] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)
    """Why the trace is partial."""
    notes: list[str] = field(default_factory=list)
    """Which observers stepped aside."""
    has_computed: bool = False
    """Whether an observer saw work, inside the window or not."""
    triton_programs: dict[str, dict[str, Any]] = field(default_factory=dict)
    marked_cpp_kernels: bool = False
    process: dict[str, Any] = field(default_factory=dict)
    rank_and_world: tuple[int, int] | None = None
    python_threads: list[int] | None = None
    step_source: str | None = None
    first_step: int = 0
    open_step: int | None = None
    """The last step, if only the end of the program ended it."""
    steps_wanted: int | None = None
    step_timings: list[tuple[int, str, int | None, int, bool, int | None]] = field(default_factory=list)


class Spool:
    def __init__(self, parent: Path) -> None:
        """It lies beside the output, which is known to be writable and which a program is unlikely to remove."""
        self.facts, self._parent = Facts(), parent
        self._folder: Path | None = None

    @property
    def folder(self) -> Path:
        if not (self._folder and self._folder.is_dir()):
            os.makedirs(self._parent, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix=".torchflops-", dir=self._parent))
        return self._folder

    def add(self, results: Any, period: Period) -> None:
        """Saves a stopped profiler's results first, and its details after."""
        period.name = str(len(self.facts.periods))
        export(results, self.folder / f"{period.name}.json")
        self.facts.periods.append(period)
        try:
            (self.folder / f"{period.name}.details").write_text(json.dumps(details_of(results)))
        except Exception as error:
            self.facts.notes.append(f"The trace lacks what only the profile in memory knew ({error!r}).")

    def seal(self) -> Path:
        (self.folder / FACTS).write_text(json.dumps(self.facts, default=vars))
        return self.folder


def export(results: Any, path: Path) -> None:
    results.save(str(path))
    if not path.exists():
        raise TorchflopsError(f"torch could not export its trace to {path.parent}; is that disk full?")
