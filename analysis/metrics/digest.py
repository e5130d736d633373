"""What is kept of an analysed trace. Digests merge, which is all that a job of many ranks needs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchflops.analysis.devices.hardware import Device
from torchflops.analysis.join.tables import Descriptions, Ledger
from torchflops.analysis.join.waits import Waits
from torchflops.analysis.metrics.bench import BenchRow
from torchflops.analysis.metrics.clocks import Clocks
from torchflops.analysis.metrics.collectives import Exchanges
from torchflops.analysis.metrics.ledger import summed
from torchflops.analysis.metrics.steps import Step
from torchflops.trace.metadata import Metadata


@dataclass(frozen=True)
class Selection:
    steps: frozenset[int] = frozenset()
    labels: frozenset[str] = frozenset()

    @staticmethod
    def of(step: int | Iterable[int] | None, label: str | Iterable[str] | None) -> "Selection":
        steps = step if isinstance(step, Iterable) else () if step is None else (step,)
        return Selection(frozenset(map(int, steps)), frozenset((label,) if isinstance(label, str) else label or ()))


@dataclass(frozen=True)
class Process:
    """What is known of one trace, beyond its ledger."""

    name: str
    metadata: Metadata
    notes: list[str]
    devices: list[Device]
    """Those that steps and idle time are judged on: each GPU that did work, or else the CPU."""
    steps: list[Step]
    wall_ns: int | None
    """Without the profiler, where any step has an unprofiled time."""
    busy_ns: float
    unseen_ns: int
    """Spent outside operators on a CPU, where arithmetic would not show."""
    timing_withheld: str | None
    loads_data: bool
    uses_cuda: bool
    """Or ROCm, which has the same names in torch. A trace without runtime calls is taken to."""
    lacks_kernels: bool
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    clocks: Clocks
    exchanges: Exchanges
    waits: Waits
    host_ns: dict[int, int]
    """For each step, what the host took under the profiler when it was not waiting for the GPU."""
    bench: list[BenchRow]
    began_ns: int
    ended_ns: int
    all_steps: frozenset[int]
    all_labels: frozenset[str]


@dataclass(frozen=True)
class Digest:
    ledger: Ledger
    ranks: Ledger
    """The amounts by rank and category."""
    processes: list[Process]

    @staticmethod
    def merged(digests: Sequence["Digest"]) -> "Digest":
        return Digest(
            summed(Ledger.concat([each.ledger for each in digests]), *Descriptions.declared()),
            Ledger.concat([each.ranks for each in digests]),
            [process for each in digests for process in each.processes],
        )


def idle_time_ns(processes: list[Process]) -> float | None:
    if any(each.wall_ns is None or any(step.lost_kernels for step in each.steps) for each in processes):
        return None
    return sum(max((each.wall_ns or 0) * len(each.devices) - each.busy_ns, 0) for each in processes)
