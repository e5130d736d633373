"""What `torchflops watch` prints."""

from collections import Counter
from collections.abc import Iterator

from torchflops.analysis.devices.hardware import Hardware
from torchflops.analysis.render.blocks import Block, Grid, Line, grid
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field, Quantity
from torchflops.analysis.reports.formatting import percent, scaled, significant, time
from torchflops.watching.rates import TENSOR_ERROR
from torchflops.watching.summary import Row

_WHOLE = Quantity(float, None, "{:,.0f}".format)
_RATE = Quantity(float, "TFLOP/s", lambda value: significant(value) if value >= 1 else f"{value:.2f}")
_GPU = Field("gpu", f.TEXT, "GPU", "Its number in nvidia-smi")
_ACTIVE = Field("active_pct", f.PERCENT, "active", "The share of the time in which a kernel ran")
_ACTIVE_TIME = Field("active_seconds", Quantity(float, "s", lambda value: time(value * 1e6)), "active", "That time")
_WORK = [
    Field("tensor_pct", f.PERCENT, "tensor", "The tensor pipe's activity, without fp64"),
    Field("tensor_peak_pct", f.PERCENT, "of peak", "The same against the dense peak, at the sampled clock"),
    Field("fp32_pct", f.PERCENT, "fp32", "The fp32 pipe's activity"),
    Field("fp32_tflops", _RATE, "TFLOP/s", "Its rate"),
    Field("fp64_pct", f.PERCENT, "fp64", "fp64 activity, on CUDA cores and tensor cores"),
    Field("fp64_tflops", _RATE, "TFLOP/s", "Its rate"),
    Field("memory_active_pct", f.PERCENT, "memory active", "The share of the time in which memory was read or written"),
]
_GBS = Field("gbs", _WHOLE, "GB/s", "Memory traffic")
_BANDWIDTH = Field("bandwidth_pct", f.PERCENT, "bandwidth", "Memory traffic against the most that is possible")
_CLOCK = Field("sm_clock_mhz", _WHOLE, "MHz", "The SM clock")
_POWER = Field("power_w", _WHOLE, "W", "The card's power")
_ENERGY = Field("energy_j", Quantity(float, "J", lambda value: scaled(value) + "J"), "energy", "The card's energy")
_MEMORY = Field("peak_memory_bytes", f.SIZE, "peak memory", "The most that all processes held in any sample")
_WORTH_A_WORD_PCT = 0.5


def live_blocks(rows: list[Row], notes: list[str]) -> list[Block]:
    return [_grid(rows, _ACTIVE, _CLOCK, _POWER, _MEMORY.headed("memory")), *_warnings(notes)]


def summary_blocks(summary: Row, hardware: list[Hardware | None]) -> list[Block]:
    gpus = summary["gpus"]
    kinds = Counter(gpu["name"] or "unnamed GPU" for gpu in gpus)
    names = ", ".join(f"{number} x {name}" if number > 1 else name for name, number in kinds.items())
    blocks: list[Block] = [Line(f"{names} on {summary['host']}, for {time(summary['seconds'] * 1e6)}", style="heading")]
    if active := [gpu | gpu["while_active"] for gpu in gpus if gpu["while_active"]["active_pct"]]:
        blocks += [Line("While a kernel ran", style="heading"), _grid(active, _ACTIVE_TIME, _CLOCK, _POWER)]
    whole = [gpu | gpu["whole_run"] for gpu in gpus]
    if len(gpus) > 1 and any(value is not None for value in summary["total"].values()):
        whole.append({"gpu": "all"} | summary["total"])
    blocks += [Line("Over the whole run", style="heading"), _grid(whole, _ACTIVE, _POWER, _ENERGY, _MEMORY)]
    return [*blocks, *_readings(gpus, active, hardware), *_warnings(summary["notes"])]


def _grid(rows: list[Row], first: Field, *last: Field) -> Grid:
    lacks_peak = any(row["gbs"] is None and row["bandwidth_pct"] is not None for row in rows)
    return grid(rows, [_GPU, first, *_WORK, _BANDWIDTH if lacks_peak else _GBS, *last])


def _readings(gpus: list[Row], active: list[Row], hardware: list[Hardware | None]) -> Iterator[Line]:
    """How to read the figures that matter in this run."""

    def matters(name: str) -> list[Row]:
        return [row for row in active if (row[name] or 0) >= _WORTH_A_WORD_PCT]

    if rows := matters("tensor_peak_pct"):
        best = max(rows, key=lambda row: row["tensor_peak_pct"])
        share, peaks = best["tensor_peak_pct"], hardware[[gpu["gpu"] for gpu in gpus].index(best["gpu"])]
        rates = [
            f"{significant(share / 100 * peak)} in {precision}"
            for precision in ("tf32", "bf16", "fp8")
            if peaks and (peak := peaks.peak("tensor_core", precision))
        ]
        example = f" In TFLOP/s, {percent(share)} would be {', '.join(rates)}." * bool(rates)
        yield Line(
            f"The pipe does not tell its precision, only its share of the peak; {TENSOR_ERROR}.{example}", "Tensor"
        )
    if any(row[f"{pipe}_tflops"] for pipe in ("fp32", "fp64") for row in matters(f"{pipe}_pct")):
        yield Line(
            "They take each instruction for a full multiply-add: right for GEMMs, and a ceiling otherwise.", "FLOP/s"
        )
    for causes in sorted({gpu["throttle"] for gpu in gpus} - {None, "none"}):
        labels = ", ".join(gpu["gpu"] for gpu in gpus if gpu["throttle"] == causes)
        yield Line(f"GPU {labels} throttled by: {causes}", "Clock")


def _warnings(notes: list[str]) -> list[Line]:
    return [Line(note, "!", "warning") for note in notes]
