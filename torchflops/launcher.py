"""This process's place in a job, from the launcher's environment, and the file that it writes."""

import hashlib
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from torchflops.errors import TorchflopsError
from torchflops.files import StrPath, checked_output, explained, timestamped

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
    for rank, world, local, naming in _LAUNCHERS:
        if (
            os.environ.get(rank, "").isdecimal()
            and os.environ.get(world, "").isdecimal()
            and int(os.environ[world]) > 1
        ):
            run = _run_name(naming, os.environ[world])
            run_id = hashlib.sha256(run.encode()).hexdigest()[:16] if run else None
            return Place(run_id, int(os.environ[rank]), int(os.environ[world]), int(os.environ.get(local) or 0))
    return Place(os.urandom(8).hex())


def _run_name(variables: tuple[str, ...], world_size: str) -> str:
    """Something that all ranks of one run share, without talking to each other. It may be empty."""
    if any(os.environ.get(name) == world_size for name in _RANKS_ON_THIS_HOST):
        launcher = psutil.Process().parent()
        # A wrapper script around each rank inherits the rank; the launcher itself has none.
        while launcher and {"RANK", "PMI_RANK"} & _environment(launcher).keys():
            launcher = launcher.parent()
        if launcher:
            return f"{socket.gethostname()} {launcher.pid} {launcher.create_time():.0f}"
    values = [os.environ.get(name, "") for name in (*variables, "SLURM_JOB_ID")]
    return " ".join(value for value in values if value not in ("", "none"))


def _environment(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except psutil.Error:
        return {}


def trace_path(output: StrPath | None, place: Place, *, stem: str, overwrite: bool) -> Path:
    """In a folder each rank writes rankN.parquet; beside a file name, NAME.rankN.parquet."""
    in_job = place.world_size > 1
    if output is None:
        output = f"{stem}-{place.run_id or 'job'}/" if in_job else timestamped(stem)
    path = Path(output).expanduser()
    if os.fspath(output).endswith(("/", os.sep)) or path.is_dir() or (in_job and not path.suffix):
        with explained(output):
            path.mkdir(parents=True, exist_ok=True)
        path /= f"rank{place.rank}.parquet"
    elif in_job and str(place.rank) not in re.findall(r"\d+", path.stem):
        path = path.with_suffix(f".rank{place.rank}{path.suffix}")
    if path.name.endswith((".json", ".json.gz", ".py")):
        raise TorchflopsError(f"cannot write {output}: a trace is Parquet, so name it .parquet")
    return checked_output(path, overwrite=overwrite)
