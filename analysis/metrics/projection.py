"""What each kernel would take on another GPU, from what bounds it."""

from typing import NamedTuple

import numpy as np

from torchflops.analysis.devices.hardware import Hardware
from torchflops.analysis.join.tables import Ledger
from torchflops.columns import Array, Coded, apply

_FIXED_NS = 2000  # a kernel's start and end, on any GPU
_REACHABLE = 0.9  # of a peak or a bandwidth
_USUAL = 0.6  # of the time, where a kernel's FLOPs or bytes are unknown
_WIDER = {"fp4": "fp8", "fp8": "bf16", "int8": "bf16", "bf16": "fp16", "fp16": "fp32", "tf32": "fp32"}
_BOUNDS = ("arithmetic", "memory", "launch", "link")


class Projected(NamedTuple):
    """For each row of a ledger."""

    likely_ns: Array
    least_ns: Array
    most_ns: Array
    bound: Coded[str]
    """What sets its time on the other GPU."""


def substitute(target: Hardware, unit: str, precision: str) -> tuple[str, float] | None:
    """The precision that the target would use, and its peak."""
    units = ("cuda_core",) if unit == "cuda_core" and precision != "fp64" else ("tensor_core", "cuda_core")
    if peak := next(filter(None, (target.peak(each, precision) for each in units)), None):
        return precision, peak
    return substitute(target, unit, _WIDER[precision]) if precision in _WIDER else None


def projected(ledger: Ledger, source: Hardware, target: Hardware) -> Projected:
    """The part of a kernel's time that its bound explains follows that bound. The rest may or may not."""
    time, memory = ledger.duration_ns.astype(float), (source.bandwidth_gbs or 1) / (target.bandwidth_gbs or 1)

    def slowdown(unit: str, precision: str, peak: float | None) -> float:
        own = peak or (substitute(source, unit, precision) or ("", 0))[1]
        there = substitute(target, unit, precision)
        return own / there[1] if own and there else 0 if precision == "bf16" else slowdown("tensor_core", "bf16", None)

    arithmetic = apply(slowdown, ledger.unit, ledger.precision, ledger.peak).array(float)
    arithmetic[arithmetic == 0] = memory
    fixed = np.minimum(time, _FIXED_NS * ledger.launches)
    multiplies = (ledger.math_ns > 0) | (ledger.basis.isin("unknown") & ~ledger.precision.isin("unknown"))
    computing = np.where(ledger.ideal_ns > 0, ledger.ideal_ns / _REACHABLE, _USUAL * time * multiplies)
    moving = np.where(ledger.streaming_ns > 0, ledger.streaming_ns / _REACHABLE, _USUAL * time * ~multiplies)
    there = np.maximum(computing * arithmetic, moving * memory)
    factor = there / np.maximum(here := np.maximum(computing, moving), 1e-9)
    explained = np.minimum(here, time - fixed)
    linked = ledger.is_host_copy | ledger.category.isin("collectives")

    def estimate(following: float) -> Array:
        return np.where(linked, time, fixed + explained * factor + (time - fixed - explained) * factor**following)

    kinds = np.select([linked, 2 * fixed > time, computing * arithmetic >= there], [3, 2, 0], 1)
    ends = estimate(0), estimate(1)
    return Projected(estimate(0.5), np.minimum(*ends), np.maximum(*ends), Coded(kinds, _BOUNDS))
