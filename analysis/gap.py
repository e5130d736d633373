"""Splits the distance from peak into named parts that add up."""

from typing import Any

import numpy as np

from torchflops.analysis.clocks import Sample
from torchflops.analysis.hardware import Device
from torchflops.columns import Array, Table, apply

KERNEL_PARTS = {
    "clock_ns": "clock held down",
    "memory_ns": "memory-bound",
    "padding_ns": "tile padding",
    "wave_ns": "part-filled last wave",
}
GAP_COLUMNS = tuple(KERNEL_PARTS)


def with_gap(launches: Table) -> Table:
    """Takes each rated kernel from its time at peak up to its real time, one cause after another."""
    duration = launches.rated_ns.astype(float)
    ideal = np.minimum(launches.ideal_ns, duration)
    floor = np.clip(memory_time_ns(launches), ideal, duration)
    speed = apply(_clock_fraction, launches.sample, launches.device, launches.unit, launches.precision).array(float)
    at_rated_clock = np.where(floor > ideal, duration, np.maximum(duration * speed, floor))
    padding = np.maximum(launches.executed_flops.astype(float), 1) / np.maximum(launches.flops.astype(float), 1)
    padded = np.clip(ideal * padding, floor, at_rated_clock)
    in_waves = np.clip(ideal * np.maximum(padding, 1) / launches.wave_fill, padded, at_rated_clock)
    return launches.assign(
        clock_ns=duration - at_rated_clock,
        memory_ns=floor - ideal,
        padding_ns=padded - floor,
        wave_ns=in_waves - padded,
    )


def memory_time_ns(table: Table) -> Array:
    """What the rows' bytes take at the device's bandwidth; 0 where either is unknown."""
    bandwidth = table.device.map(lambda device: (device.hardware and device.hardware.bandwidth_gbs) or np.inf)
    time: Array = table.bytes / bandwidth.array(float)
    return time


def _clock_fraction(sample: Sample | None, device: Device, unit: str, precision: str) -> float:
    rated = device.hardware and device.hardware.rated_clock_mhz(unit, precision)
    return (
        min(sample.sm_clock_mhz / rated, 1.0) if sample and sample.throttle and sample.sm_clock_mhz and rated else 1.0
    )


def kernel_parts(table: Table) -> dict[str, Array]:
    """The parts of `rated_ns`. The remainder is negative for a rate above the peak."""
    parts = {"at peak": table.ideal_ns} | {title: table.columns[name] for name, title in KERNEL_PARTS.items()}
    return parts | {"remainder": table.rated_ns - sum(parts.values())}


def run_parts(ledger: Table, idle_ns: float | None) -> list[dict[str, Any]]:
    """The parts of the whole run's time, with overlap taken out."""
    busy = ledger.busy_ns / np.maximum(ledger.duration_ns, 1)
    copies, collectives = ledger.category.isin("copies"), ledger.category.isin("collectives")
    work = ~(copies | collectives)
    times = kernel_parts(ledger) | {
        "arithmetic with no peak": ledger.math_ns - ledger.rated_ns,
        "helper kernels": (ledger.call_ns - ledger.math_ns) * work,
        "elementwise and other kernels": (ledger.duration_ns - ledger.call_ns - ledger.unknown_ns) * work,
        "uncounted work": ledger.unknown_ns * work,
        "copies": (ledger.duration_ns - ledger.math_ns) * copies,
        "exposed communication": (ledger.duration_ns - ledger.math_ns) * collectives,
    }
    parts = {name: float((time * busy).sum()) for name, time in times.items()} | {"idle": idle_ns or 0.0}
    whole = sum(parts.values())
    return [
        {"gap": name, "time_us": time / 1000, "time_pct": 100 * time / whole}
        for name, time in parts.items()
        if time and whole
    ]
