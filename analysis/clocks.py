"""The GPU's clock, power and throttle reasons, from the samples in a trace."""

from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from torchflops.columns import NONE, Array, Coded, Groups, Table, indices
from torchflops.trace import from_attributes

_STALE_NS = 200_000_000


class Sample(NamedTuple):
    sm_clock_mhz: float | None = None
    power_w: float | None = None
    throttle: tuple[str, ...] = ()


def nearest_samples(events: Table, launches: Table) -> Coded[Sample | None]:
    """For each launch, the sample of its GPU that is nearest in time."""
    samples, nearest = indices(events.category.isin("sample")), np.full(len(launches), NONE)
    samples = samples[np.argsort(events.start_ns[samples])]
    for group in Groups.of(events.device[samples]).rows():
        own, times = samples[group], events.start_ns[samples[group]]
        rows = indices(launches.device_index == events.device[own[0]])
        middle = launches.start_ns[rows] + launches.duration_ns[rows] // 2
        found = np.searchsorted(times[:-1] + np.diff(times) // 2, middle)
        nearest[rows] = np.where(np.abs(times[found] - middle) < _STALE_NS, own[found], NONE)
    return events.attributes.take(nearest, None).map(_sample)


def _sample(text: str | None) -> Sample | None:
    fields = from_attributes(text)
    return (
        Sample(fields.get("sm_clock_mhz"), fields.get("power_w"), tuple(fields.get("throttle", ()))) if text else None
    )


def typical_clocks(samples: Coded[Sample | None], duration_ns: Array) -> dict[str, Any]:
    """Means over the time that the launches ran."""
    time = np.bincount(samples.codes, duration_ns, len(samples.values))
    held = [(sample, weight) for sample, weight in zip(samples.values, time, strict=True) if sample and weight]

    def mean(name: str) -> float | None:
        pairs = [(value, weight) for sample, weight in held if (value := getattr(sample, name)) is not None]
        return float(np.average([v for v, _ in pairs], weights=[w for _, w in pairs])) if pairs else None

    causes = sorted({cause for sample, _ in held for cause in sample.throttle})
    return {
        "sm_clock_mhz": mean("sm_clock_mhz"),
        "power_w": mean("power_w"),
        "throttle": (", ".join(causes) or "none") if held else None,
    }


def median_of(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
