"""The traces that the processes of one command write: each one's place in the job, and its file."""

import os
from itertools import chain, count
from pathlib import Path

from msgspec.structs import replace

from torchflops.capture.processes.plan import Plan
from torchflops.capture.saving.assembly import described
from torchflops.capture.saving.spool import Facts
from torchflops.errors import TorchflopsError
from torchflops.launcher import Place, launchers_place, path_with_label, rank_path, traces_beside
from torchflops.trace import Trace
from torchflops.trace.parquet import read_metadata


def place_of(plan: Plan, facts: Facts, is_root: bool) -> Place:
    launched = launchers_place()
    rank, world = facts.rank_and_world or (launched.rank, launched.world_size)
    if world == 1:
        return Place(plan.command_id)
    if plan.in_job:
        return Place(plan.run_id, rank, world)
    # The process that was started is a rank itself only under Lightning, or if each rank was started by hand.
    started_the_others = not is_root or ("NODE_RANK" in os.environ and "RANK" not in os.environ)
    return Place(plan.command_id if started_the_others and _is_one_host(world) else launched.run_id, rank, world)


def _is_one_host(world: int) -> bool:
    if local := os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return local == str(world)
    return os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1")


def placed(trace: Trace, plan: Plan, facts: Facts, place: Place, alive_s: tuple[float, float]) -> Trace:
    metadata = described(trace.metadata, "record", place, facts.process)
    return Trace(trace.events, replace(metadata, command_id=plan.command_id, alive_s=alive_s))


def relatives(plan: Plan) -> list[Path]:
    """What this command's processes have written so far."""
    return [path for path in traces_beside(plan.output) if _is_of_this_command(path, plan)]


def free_path(plan: Plan, place: Place, is_top: bool) -> Path:
    """The output itself for the command's own process, and a name beside it for each other."""
    own = [rank_path(plan.output, place)] if is_top or place.world_size > 1 else []
    # A command may run one job after another, as Lightning's ddp_spawn does to fit and then to test.
    labels = (f"rank{place.rank}.{n + 1}" if place.world_size > 1 else f"process{n}" for n in count(1))
    paths = chain(own, (path_with_label(plan.output, label) for label in labels))
    return next(path for path in paths if not _is_of_this_command(path, plan))


def note_of_relatives(paths: list[Path]) -> str:
    names = ", ".join(path.name for path in paths[:4]) + ", ..." * (len(paths) > 4)
    return f"The work of the program's child processes is not in this trace, but in {names}."


def _is_of_this_command(path: Path, plan: Plan) -> bool:
    try:
        return read_metadata(path).command_id == plan.command_id
    except TorchflopsError:
        return False
