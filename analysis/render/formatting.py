"""Numbers and names as people read them."""

import math
import re
from typing import Any

from torchflops.analysis.kernels import short_name
from torchflops.errors import printable
from torchflops.names import UNIT_TITLES

_TITLES = {
    "tflops": "TFLOP/s",
    "flops": "FLOP",
    "peak_pct": "of peak",
    "peak_tflops": "dense peak",
    "flops_pct": "of FLOPs",
    "time_pct": "of time",
    "flops_basis": "basis",
    "duration_us": "time",
    "gbs": "GB/s",
    "mfu_pct": "MFU",
    "hfu_pct": "HFU",
    "tflops_with_helpers": "with helpers",
    "end_to_end_tflops": "end to end",
    "sm_clock_mhz": "MHz",
    "power_w": "W",
    "speedup": "speed-up",
    "rel_error": "rel. error",
    "step_us": "step time",
    "unprofiled_step_us": "unprofiled",
    "exposed_communication_us": "exposed comm.",
}


def significant(value: float) -> str:
    """Three digits, and every digit before the point."""
    if not value or not math.isfinite(value) or abs(value) < 1e-4:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def scaled(value: float, base: int = 1000, prefixes: tuple[str, ...] = ("", "k", "M", "G", "T", "P", "E")) -> str:
    """`1.23 G`"""
    power = min(int(math.log(max(abs(value), 1), base)), len(prefixes) - 1)
    return f"{significant(value / base**power) if power else f'{value:.3g}'} {prefixes[power]}"


def size(number_of_bytes: float) -> str:
    return scaled(number_of_bytes) + "B"


def time(microseconds: float) -> str:
    unit, scale = ("s", 1e6) if abs(microseconds) >= 1e6 else ("ms", 1e3) if abs(microseconds) >= 1e3 else ("µs", 1)
    return f"{significant(round(microseconds, 3) / scale)} {unit}"


def percent(value: float) -> str:
    return "<0.1%" if 0 < value < 0.05 else f"{value:.1f}%"


def title(column: str) -> str:
    return _TITLES.get(column) or re.sub(r"_(us|pct|bytes|flops)$", "", column).replace("_", " ")


def cell(column: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        if column.endswith("unit"):
            return UNIT_TITLES.get(value, value)
        return printable(short_name(value) if column == "kernel" and not value.startswith(("Mem", "aten::")) else value)
    if column.endswith("_us"):
        return time(value)
    if column.endswith("_pct"):
        return percent(value)
    if column.endswith("bytes"):
        return size(value)
    if column.endswith("flops") and not column.endswith("tflops"):
        return scaled(value).strip()
    if column == "speedup" or "_over_" in column:
        return f"{value:.{1 if value >= 10 else 2}f}x"
    if column == "rel_error":
        return f"{value:.1e}" if value else "0"
    if column in ("alpha", "beta"):
        return f"{value:g}"
    return (
        significant(value)
        if isinstance(value, float)
        else f"{value:,}"
        if column in ("launches", "calls")
        else str(value)
    )
