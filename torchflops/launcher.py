"""This process's place in a job, from the launcher's environment, and the file that it writes."""

import glob
import hashlib
import os
import re
import socket
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from torchflops.files import StrPath, check_trace_name, checked_output, explained, timestamped

# The innermost launcher comes first: torchrun may itself run under srun.
# Each has the variables for the rank, the world size, the rank on this host, and what names the run.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", ("TORCHELASTIC_RUN_ID",)),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", ("PMIX_NAMESPACE",)),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", ("PMI_KVSNAME",)),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)
_RANKS_ON_THIS_HOST = ("LOCAL_WORLD_SIZE", "MPI_LOCALNRANKS")


@dataclass(frozen=True)
class Place:
    run_id: str | None
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def this_place() -> Place:
    place = launchers_place()
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        place = replace(place, rank=distributed.get_rank(), world_size=distributed.get_world_size())
    if place.world_size == 1:
        return Place(os.urandom(8).hex())
    on_one_host = any(os.environ.get(name) == str(place.world_size) for name in _RANKS_ON_THIS_HOST)
    return replace(place, run_id=(on_one_host and _digest(_launcher_process())) or place.run_id)


def launchers_place() -> Place:
    """From the environment alone. The run's id is something that all ranks share without talking to each other."""
    variables = dict(os.environ)
    if variables.get("NODE_RANK") == "0" and "LOCAL_RANK" in variables:  # Lightning's launcher sets no RANK
        variables.setdefault("RANK", variables["LOCAL_RANK"])
    for rank, world, local, naming in _LAUNCHERS:
        if variables.get(rank, "").isdecimal() and variables.get(world, "").isdecimal() and int(variables[world]) > 1:
            names = (variables.get(name, "") for name in (*naming, "SLURM_JOB_ID"))
            run_id = _digest(" ".join(name for name in names if name not in ("", "none")))
            return Place(run_id, int(variables[rank]), int(variables[world]), int(variables.get(local) or 0))
    return Place(None)


def _digest(text: str) -> str | None:
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None


def _launcher_process() -> str:
    launcher = psutil.Process().parent()
    # A wrapper script around each rank inherits the rank; the launcher itself has none.
    while launcher and {"RANK", "PMI_RANK"} & _environment(launcher).keys():
        launcher = launcher.parent()
    return f"{socket.gethostname()} {launcher.pid} {launcher.create_time():.0f}" if launcher else ""


def _environment(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.Error:
        return {}


def chosen_output(output: StrPath | None, place: Place, stem: str) -> str:
    """As an absolute path, which survives a change of working folder. A folder's ends in a slash."""
    in_job = place.world_size > 1
    if output is None:
        output = f"{stem}-{place.run_id or 'job'}/" if in_job else timestamped(stem)
    path = Path(output).expanduser().resolve()
    if os.fspath(output).endswith(("/", os.sep)) or path.is_dir() or (in_job and not path.suffix):
        return os.path.join(path, "")
    check_trace_name(path)
    return str(path)


def trace_path(output: StrPath | None, place: Place, *, stem: str, overwrite: bool) -> Path:
    """This process's file, checked."""
    return checked_output(rank_path(chosen_output(output, place, stem), place), overwrite=overwrite)


def rank_path(output: str, place: Place, suffix: str = ".parquet") -> Path:
    """In a folder each rank writes rankN.parquet; beside a file name, NAME.rankN.parquet, unless that says rankN."""
    names_the_rank = re.search(rf"rank[-_.]?0*{place.rank}(?!\d)", Path(output).stem, re.I)
    if (place.world_size == 1 or names_the_rank) and not (output.endswith(os.sep) or os.path.isdir(output)):
        return Path(output)
    return path_with_label(output, f"rank{place.rank}", suffix)


def path_with_label(output: str, label: str, suffix: str = ".parquet") -> Path:
    path = Path(output)
    if output.endswith(os.sep) or path.is_dir() or not (path.suffix or path.exists()):
        with explained(output):
            path.mkdir(parents=True, exist_ok=True)
        return path / f"{label}{suffix}"
    return path.with_suffix(f".{label}{suffix}")


def traces_beside(output: str, suffix: str = ".parquet") -> list[Path]:
    """The files that exist under the names that the processes of a job would give this output."""
    path = Path(output)
    start = os.path.join(path, "") if path.is_dir() else f"{path.with_suffix('')}."
    names = (name for label in ("rank", "process") for name in glob.glob(f"{glob.escape(start)}{label}[0-9]*{suffix}"))
    return [path] * path.is_file() + sorted(map(Path, names))
