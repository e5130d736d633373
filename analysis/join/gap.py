"""Estimates, for each launch, the causes of the gap between its time and its time at peak."""

import numpy as np

from torchflops.analysis.devices.hardware import Device
from torchflops.analysis.join.samples import Sample
from torchflops.analysis.join.tables import Launches
from torchflops.columns import apply


def with_gap(launches: Launches) -> Launches:
    """Takes each rated kernel from its time at peak up to its real time, one cause after another."""
    duration = launches.rated_ns.astype(float)
    ideal = np.minimum(launches.ideal_ns, duration)
    floor = np.clip(launches.streaming_ns, ideal, duration)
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


def _clock_fraction(sample: Sample | None, device: Device, unit: str, precision: str) -> float:
    rated = device.hardware and device.hardware.rated_clock_mhz(unit, precision)
    return (
        min(sample.sm_clock_mhz / rated, 1.0) if sample and sample.throttle and sample.sm_clock_mhz and rated else 1.0
    )
