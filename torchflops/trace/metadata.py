"""What a trace says of itself, beside its events."""

from typing import Any

import msgspec

FORMAT_VERSION = 1


class Gpu(msgspec.Struct, frozen=True):
    index: int
    name: str = ""
    compute_capability: str | None = None
    sm_count: int | None = None
    memory_bytes: int | None = None


class StepTiming(msgspec.Struct, frozen=True):
    """A step that `record` saw. Steps with equal `work` made the same calls, on inputs whose size is `load`."""

    step: int
    work: str
    unprofiled_ns: int | None = None
    load: int = 0
    evaluation: bool = False
    """It is numbered as the `evaluation` events are."""
    host_ns: int | None = None
    """What the host took to get through it without the profiler, which is less where it ran ahead of the GPU."""


class BenchCase(msgspec.Struct, frozen=True, kw_only=True):
    """One experiment of `bench`: what was asked for, and what the check of its result found."""

    experiment: str = "gemm"
    device: str
    precision: str
    m: int
    n: int
    k: int
    batch: int = 1
    layout: str = "nn"
    alpha: float = 1.0
    beta: float = 0.0
    fast_accumulation: bool = False
    threads: int | None = None
    cache: str = "warm"
    mode: str = "burst"
    transfer: str | None = None
    rel_error: float | None = None
    wrong: bool = False
    skipped: str | None = None


class Observed(msgspec.Struct, frozen=True, kw_only=True):
    """What a source of traces can vouch for. The analysis asks this, and never the source's name."""

    kernels: bool
    """It tried to collect the GPU's kernels. Otherwise a listed GPU without any may have been busy unseen."""
    host_work: bool
    """It tells where operators' tensors were. Otherwise one that launched nothing may still have used the GPU."""
    shapes: bool
    """Its operators' arguments, where it has any, can be given to formulas."""
    wall_time: bool
    """The time between kernels is the program's own, so idle time and MFU mean something."""
    counters: bool = False
    """Kernels carry hardware counters. Each was run again and again to read them."""
    allocator: bool = True
    """Peak memory is that of torch's allocator, and not all that the driver saw the process use."""
    cpp_kernels: bool = False
    """The C++ kernels that torch.compile makes for a CPU have events."""
    torch: bool = True
    """The program uses PyTorch, so advice may speak of it."""


STOCK_PROFILE = Observed(kernels=False, host_work=False, shapes=True, wall_time=True)
OWN_PROFILE = Observed(kernels=True, host_work=True, shapes=True, wall_time=True)
COUNTED_PROFILE = Observed(kernels=True, host_work=True, shapes=True, wall_time=False, counters=True, allocator=False)
# Files from 0.1.0 name their source and no more.
_OBSERVED_BY_NAME = {"record": OWN_PROFILE, "profile": OWN_PROFILE, "bench": OWN_PROFILE, "ncu": COUNTED_PROFILE}


class Metadata(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    source: str
    observed: Observed
    events: int | None = None
    run_id: str | None = None
    command_id: str | None = None
    """Shared by all processes that one `record` reached."""
    pid: int | None = None
    """Of a process that shared its file with others."""
    alive_s: tuple[float, float] | None = None
    """From the process's start to the end of its recording, by its host's clock."""
    host: str | None = None
    rank: int | None = None
    world_size: int | None = None
    complete: bool = True
    notes: list[str] = []
    versions: dict[str, str] = {}
    gpus: list[Gpu] = []
    cpu: str | None = None
    cpu_threads: int | None = None
    blas: str | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    steps: list[StepTiming] = []
    largest_square: dict[str, dict[str, int]] = {}
    bench_cases: list[BenchCase] = []


def stored_metadata(fields: dict[str, Any]) -> Metadata:
    """From the JSON that this release or an earlier one wrote."""
    observed = _OBSERVED_BY_NAME.get(str(fields.get("source")), STOCK_PROFILE)
    return msgspec.convert({"observed": msgspec.to_builtins(observed)} | fields, Metadata)
