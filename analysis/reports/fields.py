"""How a column is declared, and the columns that several views share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torchflops.analysis.devices.kernels import short_name
from torchflops.analysis.reports import formatting
from torchflops.errors import printable
from torchflops.names import UNIT_TITLES


@dataclass(frozen=True)
class Quantity:
    """A type of value, with its unit and the way that people read it."""

    type: type
    unit: str | None
    text: Callable[[Any], str]
    nullable: bool = True
    """Whether a DataFrame gives these integers pandas' nullable type."""


TEXT = Quantity(str, None, printable)
FLAG = Quantity(bool, None, str)
INTEGER = Quantity(int, None, str)
ORDINAL = Quantity(int, None, str, nullable=False)
TALLY = Quantity(int, None, "{:,}".format, nullable=False)
FACTOR = Quantity(float, None, "{:g}".format)
RATIO = Quantity(float, None, formatting.times)
PERCENT = Quantity(float, "%", formatting.percent)
TIME = Quantity(float, "µs", formatting.time)
WORK = Quantity(int, "FLOP", lambda value: formatting.scaled(value).strip())
SIZE = Quantity(int, "bytes", formatting.size)
RATE = Quantity(float, "TFLOP/s", formatting.significant)
BANDWIDTH = Quantity(float, "GB/s", formatting.significant)


@dataclass(frozen=True)
class Field:
    """One column. Text, CSV, JSON, DataFrames and the page all draw on this."""

    name: str
    quantity: Quantity = field(compare=False)
    heading: str = field(compare=False)
    meaning: str = field(compare=False)

    def headed(self, heading: str) -> "Field":
        return replace(self, heading=heading)

    def text(self, value: Any) -> str:
        return "-" if value is None else self.quantity.text(value)


def _kernel_text(name: str) -> str:
    return printable(name if name.startswith(("Mem", "aten::")) else short_name(name))


KERNEL = Field("kernel", Quantity(str, None, _kernel_text), "kernel", "The kernel's name, or on a CPU the operator's")
OP = Field("op", TEXT, "op", "The operator that owns the work, or else the innermost")
SHAPE = Field("shape", TEXT, "shape", "MxNxK for a product, and otherwise the inputs' sizes")
DTYPE = Field("dtype", TEXT, "dtype", "The type of the operator's first tensor")
UNIT = Field("unit", Quantity(str, None, lambda unit: UNIT_TITLES.get(unit, unit)), "unit", "Where the arithmetic ran")
PRECISION = Field("precision", TEXT, "precision", "The format that the multiplies used")
DEVICE = Field("device", TEXT, "device", "The processor's name")
CATEGORY = Field("category", TEXT, "category", "The kind of work")
PHASE = Field("phase", TEXT, "phase", "Forward, backward or optimizer")
MODULE = Field("module", TEXT, "module", "The innermost module; a backward kernel has its forward's")
CLASS = Field("class", TEXT, "class", "The innermost module's class")
LINE = Field("line", TEXT, "line", "The line of your code or the model's; a backward kernel has its forward's")
FUNCTION = Field("function", TEXT, "function", "The function that holds the line")
COLLECTIVE = Field("collective", TEXT, "collective", "The kind of communication")
LABEL = Field("label", TEXT, "label", "The innermost record_function label or region")
STEP = Field("step", INTEGER, "step", "The step's number")
RANK = Field("rank", INTEGER, "rank", "The process's number in its job")
BATCH = Field("batch", INTEGER, "batch", "Products in one call")
M = Field("m", INTEGER, "m", "Rows of the product")
N = Field("n", INTEGER, "n", "Columns of the product")
K = Field("k", INTEGER, "k", "The length of each dot product")

LAUNCHES = Field("launches", TALLY, "launches", "Kernels and copies, or on a CPU operators")
CALLS = Field("calls", TALLY, "calls", "Operator calls")
FLOPS = Field("flops", WORK, "FLOP", "Dense arithmetic, with a multiply-add as 2")
FLOPS_BASIS = Field("flops_basis", TEXT, "basis", "How well the least certain part of the FLOP count is known")
FLOPS_PCT = Field("flops_pct", PERCENT, "of FLOPs", "Share of all FLOPs that have a count")
EPILOGUE_FLOPS = Field("epilogue_flops", WORK, "epilogue", "Scaling and bias after a product, left out of the FLOPs")
RECOMPUTED_FLOPS = Field("recomputed_flops", WORK, "recomputed", "The part of the FLOPs that repeats earlier work")
EXECUTED_FLOPS = Field("executed_flops", WORK, "executed", "What the hardware did, with the padding of its tiles")
PROFILER_FLOPS = Field("profiler_flops", WORK, "profiler", "torch.profiler's own estimate")
BYTES = Field("bytes", SIZE, "bytes", "Memory read and written")
DURATION = Field("duration_us", TIME, "time", "Kernels' device time, or on a CPU operators' wall time")
BUSY = Field("busy_us", TIME, "busy", "Time with overlap taken out")
TIME_PCT = Field("time_pct", PERCENT, "of time", "Share of the time of all work; by category, of all time")
UNCOUNTED = Field("uncounted_us", TIME, "uncounted", "Time of the work that has no FLOP count")
TFLOPS = Field("tflops", RATE, "TFLOP/s", "FLOPs over the time of the kernels that carry them")
TFLOPS_WITH_HELPERS = Field(
    "tflops_with_helpers", RATE, "with helpers", "FLOPs over the time of all the call's kernels"
)
PEAK_TFLOPS = Field("peak_tflops", RATE, "dense peak", "The device's peak for this unit and precision")
PEAK_PCT = Field("peak_pct", PERCENT, "of peak", "The time at the dense peak over the time taken")
GBS = Field("gbs", BANDWIDTH, "GB/s", "Bytes over the time of the kernels that moved them")
BANDWIDTH_PCT = Field("bandwidth_pct", PERCENT, "of bandwidth", "GB/s against the bandwidth of the device's memory")
FORWARD_TIME = Field("forward_us", TIME, "forward", "Time in the forward pass")
BACKWARD_TIME = Field("backward_us", TIME, "backward", "Time in the backward pass")
OPTIMIZER_TIME = Field("optimizer_us", TIME, "optimizer", "Time in the optimizer")
NEAR = Field("near_us", TIME, "only near", "The time for which this line is only the nearest that is known")
