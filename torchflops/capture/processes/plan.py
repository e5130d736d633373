"""What to record, passed to every descendant through the environment."""

import json
import os
import sys
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from torchflops.capture.window import Window

_PLAN, TOP = "TORCHFLOPS_PLAN", "TORCHFLOPS_TOP"
_BOOT = str(Path(__file__).with_name("boot"))


def path_with_boot() -> str:
    """The PYTHONPATH under which each new Python process runs our sitecustomize."""
    others = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != _BOOT]
    return os.pathsep.join([_BOOT, *others * any(others)])


def _import_path() -> list[str]:
    """Without the script's folder, whose own psutil.py is not the one that we need."""
    asked_for = {os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each}
    starts_with_a_library = sys.flags.safe_path or sys.path[0] in asked_for
    return [*sys.path[0 if starts_with_a_library else 1 :], str(Path(__file__).parents[3])]


@dataclass(frozen=True)
class Plan:
    output: str
    """An absolute path. A folder's ends in a slash."""
    window: Window
    overwrite: bool
    quiet: bool
    root: int
    """The process that was started. It may be a launcher or a shell."""
    in_job: bool
    """Whether that process is itself a launcher's rank."""
    run_id: str | None
    command_id: str = field(default_factory=lambda: os.urandom(8).hex())
    began_s: float = field(default_factory=time.time)
    python: str = sys.executable
    python_path: list[str] = field(default_factory=_import_path)
    """With `python`, what can write a trace. The program may run in an environment that cannot."""

    @staticmethod
    def of_this_process() -> "Plan | None":
        return Plan.decode(text) if (text := os.environ.get(_PLAN)) else None

    @staticmethod
    def decode(text: str) -> "Plan":
        fields = json.loads(text)
        return Plan(**fields | {"window": Window(**fields["window"])})

    def encode(self) -> str:
        return json.dumps(asdict(replace(self, window=replace(self.window, schedule=None))))

    def environment(self) -> dict[str, str]:
        """The variables under which each new Python process follows this plan."""
        return {_PLAN: self.encode(), "PYTHONPATH": path_with_boot()}

    @property
    def folder(self) -> Path:
        return Path(os.path.dirname(self.output))

    @property
    def is_root(self) -> bool:
        return self.root == os.getpid()


def is_top() -> bool:
    """Whether no Python process stands between the command and this one."""
    return os.environ.get(TOP) == str(os.getpid())
