"""A benchmark's cases and their results."""

from torchflops.analysis.metrics.bench import BenchRow, with_comparisons
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.formatting import significant
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.sheet import Sheet, View
from torchflops.errors import TorchflopsError

EXPERIMENT = Field("experiment", f.TEXT, "experiment", "gemm, ceiling, fma, bandwidth or split")
LAYOUT = Field("layout", f.TEXT, "layout", "Whether A and B were transposed")
ALPHA = Field("alpha", f.FACTOR, "alpha", "The factor on the product")
BETA = Field("beta", f.FACTOR, "beta", "The factor on C")
FAST_ACCUMULATION = Field("fast_accumulation", f.FLAG, "fast accumulation", "fp8's faster and less exact sums")
THREADS = Field("threads", f.INTEGER, "threads", "CPU threads")
TRANSFER = Field("transfer", f.TEXT, "transfer", "The kind of host memory that the operands were copied from")
REL_ERROR = Field(
    "rel_error",
    f.Quantity(float, None, lambda value: f"{value:.1e}" if value else "0"),
    "rel. error",
    "The result's distance from a more exact one",
)
MEDIAN = Field("median_us", f.TIME, "median", "The median time of a call")
BEST = Field("best_us", f.TIME, "best", "The shortest time of a call")
SPREAD = Field("spread_pct", f.PERCENT, "spread", "The interquartile range over the median")
SPEEDUP = Field("speedup", f.RATIO, "speed-up", "The rate over that with the fewest threads")
OVER_FP32 = Field(
    "speedup_over_fp32", f.RATIO, "vs fp32", "The rate over that of fp32 without tensor cores, at this size"
)
EFFICIENCY = Field("efficiency_pct", f.PERCENT, "efficiency", "The speed-up over the growth in threads")
END_TO_END = Field("end_to_end_tflops", f.RATE, "end to end", "FLOPs over the wall time")
TO_DEVICE = Field("to_device_us", f.TIME, "to GPU", "The copies of the operands")
TO_HOST = Field("to_host_us", f.TIME, "to host", "The copy of the result")
CLOCK = Field("sm_clock_mhz", f.Quantity(float, "MHz", significant), "MHz", "The mean SM clock while kernels ran")
POWER = Field("power_w", f.Quantity(float, "W", significant), "W", "The mean power while kernels ran")
THROTTLE = Field("throttle", f.TEXT, "throttle", "What held the clock down")
_SHOWN = [
    *(f.RANK, f.DEVICE, EXPERIMENT, f.PRECISION, f.UNIT, f.M, f.N, f.K, THREADS),
    *(f.TFLOPS, f.PEAK_PCT, OVER_FP32, MEDIAN, SPREAD, REL_ERROR),
]
_OTHERS = [
    *(f.BATCH, LAYOUT, ALPHA, BETA, FAST_ACCUMULATION, TRANSFER, f.FLOPS, BEST, f.TFLOPS_WITH_HELPERS, f.PEAK_TFLOPS),
    *(f.GBS, f.KERNEL, CLOCK, POWER, THROTTLE, END_TO_END, TO_DEVICE, TO_HOST, SPEEDUP, EFFICIENCY),
    Field("cache", f.TEXT, "cache", "warm, or cold if it was flushed before each call"),
    Field("mode", f.TEXT, "mode", "burst, or sustained until the power limit sets in"),
    Field("wrong", f.FLAG, "wrong", "Whether the result failed its check"),
    Field("skipped", f.TEXT, "skipped", "Why the case did not run"),
    Field("ran_as", f.TEXT, "ran as", "The precision that the kernel used"),
    Field("repeats", f.INTEGER, "repeats", "Measured calls"),
    Field("best_tflops", f.RATE, "best TFLOP/s", "The rate of the shortest call"),
    Field("device_name", f.TEXT, "device name", "The processor's name"),
    Field("wall_us", f.TIME, "wall", "The median time of a call with its copies or its gathering"),
]


def bench_results(subject: Subject) -> list[BenchRow]:
    return with_comparisons([row for process in subject.job.digest.processes for row in process.bench])


def _build(subject: Subject) -> Sheet:
    if not (rows := bench_results(subject)):
        raise TorchflopsError("the bench view needs a trace that `torchflops bench` wrote")
    return Sheet.of_rows(rows, _SHOWN + _OTHERS)


BENCH_VIEW = View("bench", "Case that a benchmark ran", _build, _SHOWN, None)
