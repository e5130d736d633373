"""The columns of the launch table, and of the ledger that sums it."""

import re
from typing import Literal, NamedTuple, get_args

from torchflops.analysis.devices.hardware import Device
from torchflops.analysis.devices.kernels import Kernel
from torchflops.analysis.formulas.work import Basis, Category, Gemm, Work
from torchflops.analysis.join.counters import Reading
from torchflops.analysis.join.engines import Batch
from torchflops.analysis.join.samples import Sample
from torchflops.columns import Coded, Floats, Integers, Mask, Rows, Table, WholeNumbers
from torchflops.names import Precision, Unit
from torchflops.trace.events import DeviceCategory

_CROSSES = re.compile("HtoD|DtoH|HostTo|ToHost")
Kind = Literal[DeviceCategory, "cpu"]
Phase = Literal["forward", "backward", "optimizer"]
PHASES: tuple[Phase, ...] = get_args(Phase)
Construct = Literal["compiled code", "loss", "gradient accumulation", "autocast", "cast"]
CONSTRUCTS: tuple[Construct, ...] = get_args(Construct)


class Source(NamedTuple):
    line: str
    """`file.py:123`"""
    function: str
    near: bool
    """It is only the nearest that is known: the function's first line, or the last line seen."""


class Collective(NamedTuple):
    name: str
    bytes: int | None
    """As nccl-tests gives sizes: of the larger buffer."""
    ranks: int | None
    group: str | None


class Descriptions(Table):
    """What ran, and where in the program. Rows that agree in all of these differ only in when they ran."""

    kind: Coded[Kind]
    kernel: Coded[str]
    """For work on the host, the operator's name."""
    op: Coded[str | None]
    device: Coded[Device]
    shape: Coded[str | None]
    dtype: Coded[str | None]
    gemm: Coded[Gemm | None]
    layout: Coded[str | None]
    category: Coded[Category]
    unit: Coded[Unit]
    precision: Coded[Precision]
    call_unit: Coded[Unit]
    """That of the kernel that did the call's arithmetic, for its helpers too."""
    call_precision: Coded[Precision]
    """Likewise."""
    peak: Coded[float | None]
    basis: Coded[Basis]
    reason: Coded[str | None]
    """Why the basis is `unknown`."""
    labels: Coded[tuple[str, ...]]
    """From the outermost in."""
    module: Coded[str | None]
    module_class: Coded[str | None]
    model: Coded[str | None]
    """The root that was called, whose name the first model's paths leave out."""
    source: Coded[Source | None]
    construct: Coded[Construct | None]
    phase: Coded[Phase | None]
    collective: Coded[Collective | None]
    math_attention: Coded[str | None]
    """Inside unfused attention, its dtype."""
    counters: Coded[Reading | None]

    @property
    def on_gpu(self) -> Mask:
        return ~self.kind.isin("cpu")

    @property
    def is_host_copy(self) -> Mask:
        return self.kernel.test(_CROSSES.search, among=self.kind.isin("memcpy"))


class Amounts(Table):
    """Everything here adds up, over launches and over ranks. Every rate is a ratio of two such sums."""

    launches: Integers
    calls: Integers
    flops: WholeNumbers
    epilogue_flops: WholeNumbers
    recomputed_flops: WholeNumbers
    executed_flops: WholeNumbers
    counted_flops: WholeNumbers
    profiler_flops: WholeNumbers
    unestimated: Integers
    """Launches with FLOPs but no `executed_flops`."""
    bytes: Floats
    duration_ns: Integers
    busy_ns: Floats
    """With overlap taken out."""
    math_ns: Integers
    """Of the kernels that carry FLOPs."""
    call_ns: Integers
    """Of those and their helpers."""
    rated_ns: Integers
    """Of those that carry FLOPs and have a peak."""
    ideal_ns: Floats
    """What these would take at their peak."""
    unknown_ns: Integers
    bounded_ns: Integers
    """Of those whose FLOPs are only an upper bound."""
    bytes_ns: Integers
    """Of the launches whose bytes are known."""
    streamed_ns: Integers
    """Of those that moved them in a memory whose bandwidth is known."""
    streaming_ns: Floats
    """What these would take at that bandwidth."""
    stepped_ns: Integers
    """Of the launches that belong to a step, and in a digest to one that took no longer than is usual."""
    fusable_ns: Floats
    """What fusing each launch with its neighbours would save."""
    launch_wait_ns: Integers
    """Idle time before the launches, where it was short."""
    stall_ns: Integers
    """And where it was long."""
    replayed: Integers
    """Launches from a CUDA graph."""
    clock_ns: Floats
    """Of the gap between `ideal_ns` and `rated_ns`, what a throttled clock cost."""
    memory_ns: Floats
    """What memory bandwidth cost."""
    padding_ns: Floats
    """What the padding of tiles cost."""
    wave_ns: Floats
    """What a part-filled last wave cost."""


class Ledger(Amounts, Descriptions):
    """The amounts, summed for each combination of some keys. It holds those keys, and no other description."""

    rank: Coded[int]
    """A key of a digest's `ranks`, but not of its ledger."""
    row: Rows
    """Its place in the whole ledger, where the findings need that."""
    label: Coded[str | None]
    """The innermost of `labels`, where a view groups by it."""
    line: Coded[str | None]
    function: Coded[str | None]
    """With `line`, the parts of `source`."""
    step: Coded[int | None]


class Links(Table):
    """One row for each thing that ran, with its rows in the trace."""

    event: Rows
    """The kernel, the copy, or the operator that the host computed."""
    host_call: Rows
    """The host event that started it."""
    origin: Rows
    """The same, except in a graph replay, where it is the launch seen at capture."""
    operator: Rows
    """The owning operator around the origin, or else the innermost."""
    replay: Rows
    """The graph launch that it is part of."""
    call: Integers
    """Equal for the rows of one operator call."""
    unlinked: Mask
    """Its launch is missing from the trace."""
    obstacle: Coded[str | None]
    """What stands in the way of a count."""
    batch: Coded[Batch | None]
    """What a serving engine says of the step."""


class Launches(Ledger, Links):
    """A ledger before it is summed: a row for each thing that ran, in order of time."""

    start_ns: Integers
    device_index: Integers
    stream: Integers
    correlation: Integers
    grid: Coded[str | None]
    work: Coded[Work]
    """Of the whole call."""
    traits: Coded[Kernel]
    carrying: Mask
    """Of its call's kernels, this is one that did the arithmetic."""
    has_flops: Mask
    whole: Mask
    """It did all of its call's arithmetic."""
    model_flops: WholeNumbers
    wave_fill: Floats
    sample: Coded[Sample | None]
    repeat: Rows
    case: Coded[int]
    """With `repeat`: the measured call of a benchmark that it belongs to."""
