"""Numbers as people read them."""

import math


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


def long_time(microseconds: float) -> str:
    """As `time`, with minutes and hours."""
    unit, scale = time_unit(microseconds)
    return time(microseconds) if unit == "s" else f"{significant(microseconds / scale)} {unit}"


def time_unit(microseconds: float) -> tuple[str, float]:
    """With its length in microseconds."""
    return ("h", 3.6e9) if microseconds >= 7.2e9 else ("min", 6e7) if microseconds >= 1.2e8 else ("s", 1e6)


def flop_rate(tflops: float) -> str:
    return (f"{significant(tflops)} T" if 1 <= tflops < 1e4 else scaled(tflops * 1e12)) + "FLOP/s"


def rate_unit(highest_tflops: float) -> tuple[str, float]:
    """With what to multiply TFLOP/s by."""
    if not 0 < highest_tflops < 1:
        return "TFLOP/s", 1
    return ("GFLOP/s", 1e3) if highest_tflops >= 1e-3 else ("MFLOP/s", 1e6)


def percent(value: float) -> str:
    return "<0.1%" if 0 < value < 0.05 else f"{value:.1f}%"


def times(value: float) -> str:
    return f"{value:.{1 if value >= 10 else 2}f}x"
