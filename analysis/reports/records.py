"""The shape of `Report.summary`, which is also what `--format json` prints."""

from typing import Literal, TypedDict

from torchflops.analysis.formulas.work import Basis
from torchflops.analysis.metrics.bench import BenchRow
from torchflops.analysis.metrics.clocks import Clocks
from torchflops.analysis.metrics.gap import GapPart
from torchflops.analysis.metrics.utilisation import TypicalStep
from torchflops.analysis.reports.findings.ranking import RankedFinding
from torchflops.analysis.reports.views.sheet import Row


class DeviceRecord(TypedDict):
    name: str
    is_gpu: bool
    count: int
    peaks: str | None
    """The model whose peaks were used."""
    peaks_measured: bool
    threads: int | None


class Totals(TypedDict):
    launches: int
    flops: int | None
    flops_basis: Basis
    profiler_flops: int | None
    duration_us: float
    busy_us: float
    host_copies_us: float
    wall_us: float | None
    time_base: Literal["unprofiled", "profiled"]
    """Of wall time and idle time, wherever the report gives them."""
    unseen_us: float
    """Long stretches outside operators on a CPU, which make `flops` a lower bound."""
    idle_pct: float | None
    idle_withheld: str | None
    tflops: float | None
    tflops_without_copies: float | None
    tflops_with_copies: float | None
    wall_tflops: float | None


class Uncounted(TypedDict):
    reason: str
    duration_us: float
    time_pct: float
    remedy: str


class Coverage(TypedDict):
    counted_pct: float | None
    upper_bound_pct: float | None
    uncounted: list[Uncounted]


class Memory(TypedDict):
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None


class JobRecord(TypedDict):
    ranks: int
    world_size: int | None
    incomplete: str | None
    slowest_rank: int | None
    """The one that the others wait for, or else the one that computes longest."""
    awaited: bool
    """The others do wait for it."""
    wait_us: float | None
    """The median rank's time in collectives before the last had arrived."""
    slowest_over_median: float | None
    exposed_communication_us: float | None


class BenchRecord(TypedDict):
    results: list[BenchRow]
    crossovers: list[BenchRow]
    split: list[BenchRow]
    blas: str | None
    largest_square: dict[str, dict[str, int]]


class Summary(TypedDict):
    source: str
    complete: bool
    notes: list[str]
    devices: list[DeviceRecord]
    totals: Totals
    precision: list[Row]
    """The precision view."""
    categories: list[Row]
    """The category view."""
    typical_categories: list[Row]
    """The same for one device, in a typical step, if all steps are of one stage."""
    causal_attention: bool
    coverage: Coverage
    steps: TypicalStep | None
    """The first of `stages`."""
    stages: list[TypicalStep]
    memory: Memory
    clocks: Clocks
    job: JobRecord | None
    bench: BenchRecord | None
    gap: list[GapPart]
    findings: list[RankedFinding]
