"""The GPU's clock, power and throttle reasons, from the samples in a trace."""

from collections.abc import Sequence
from statistics import median
from typing import TypedDict

import numpy as np

from torchflops.analysis.join.samples import Sample
from torchflops.columns import Array, Coded


class Clocks(TypedDict):
    sm_clock_mhz: float | None
    power_w: float | None
    throttle: str | None


def typical_clocks(samples: Coded[Sample | None], duration_ns: Array) -> Clocks:
    """Means over the time that the launches ran."""
    time = np.bincount(samples.codes, duration_ns, len(samples.values))
    held = [(sample, weight) for sample, weight in zip(samples.values, time, strict=True) if sample and weight]

    def mean(name: str) -> float | None:
        pairs = [(value, weight) for sample, weight in held if (value := getattr(sample, name)) is not None]
        return float(np.average([v for v, _ in pairs], weights=[w for _, w in pairs])) if pairs else None

    told = [sample.throttle for sample, _ in held if sample.throttle is not None]
    causes = sorted({cause for each in told for cause in each})
    return {
        "sm_clock_mhz": mean("sm_clock_mhz"),
        "power_w": mean("power_w"),
        "throttle": (", ".join(causes) or "none") if told else None,
    }


def median_of(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
