"""Gives each launch the reading of clock, power and throttling that was taken nearest to it."""

from typing import NamedTuple

import numpy as np

from torchflops.columns import NONE, Array, Coded, Groups, indices
from torchflops.trace.events import Events, from_attributes

_STALE_NS = 200_000_000


class Sample(NamedTuple):
    sm_clock_mhz: float | None = None
    power_w: float | None = None
    throttle: tuple[str, ...] | None = None


def nearest_samples(events: Events, device: Array, start_ns: Array, duration_ns: Array) -> Coded[Sample | None]:
    """For each launch, the sample of its GPU that is nearest in time."""
    samples, nearest = indices(events.category.isin("sample")), np.full(len(device), NONE)
    samples = samples[np.argsort(events.start_ns[samples])]
    for group in Groups.of(events.device[samples]).rows():
        own, times = samples[group], events.start_ns[samples[group]]
        rows = indices(device == events.device[own[0]])
        middle = start_ns[rows] + duration_ns[rows] // 2
        found = np.searchsorted(times[:-1] + np.diff(times) // 2, middle)
        nearest[rows] = np.where(np.abs(times[found] - middle) < _STALE_NS, own[found], NONE)
    return events.attributes.take(nearest, None).map(_sample)


def _sample(text: str | None) -> Sample | None:
    fields = from_attributes(text)
    throttle = tuple(fields["throttle"]) if "throttle" in fields else None
    return Sample(fields.get("sm_clock_mhz"), fields.get("power_w"), throttle) if text else None
