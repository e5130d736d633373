"""Where a run was slow. Steps are judged by the logarithm of their FLOP rate, so a longer batch is not slow."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import exp, log, sqrt

import numpy as np

from torchflops.columns import Floats, Mask, indices

_SLOW = 0.05
"""A step counts towards a stretch if it is this far below the usual rate."""
_WORTH_NAMING = 0.08
_STALL = log(1.5)
_SURE = 6
"""Standard deviations that noise does not reach in ten million steps."""
_SHORTEST = 5
_BLOCK = 16
_DRIFT_LASTS = 50
_LONGEST_WARM_UP = 100
_SCANNED = 4096


@dataclass(frozen=True)
class Slowness:
    """Slices and masks are over the steps that were judged."""

    usual_tflops: float
    warm_up: slice | None
    stretches: list[slice]
    stalls: Mask
    """Steps that were far too long, outside the warm-up and the stretches."""
    ordinary: Mask


def find_slowness(work: Floats, time_us: Floats, from_the_start: bool) -> Slowness:
    level = np.log(work / time_us)
    blocks = _blocks(level)
    medians, noise = np.median(blocks, axis=1), _spread(np.diff(blocks.ravel()))
    # The best rate that the run kept up for a quarter of its steps: it may have been slow for most of them.
    tolerance = max(_SLOW, 3 * min(_drift(blocks), 2 * noise))
    blocks = blocks[medians >= np.quantile(medians, 0.75, method="lower") - tolerance]
    usual = float(np.median(blocks))
    shortfall = usual - level
    spans = list(_spans(shortfall, usual - blocks.ravel(), noise))
    drift = _drift(_blocks(level[~_covered(spans, len(level))]))

    def is_deep(span: slice) -> bool:
        steps = span.stop - span.start
        chance = _SURE * max(noise / sqrt(steps), drift / sqrt(max(1.5, steps / _DRIFT_LASTS)))
        return bool(np.median(shortfall[span]) > max(_WORTH_NAMING, chance))

    # Short batches have a low rate too, but take no longer than the others.
    median_us, deep = np.median(time_us), list(filter(is_deep, spans))
    stalls = (shortfall > max(_STALL, _SURE * noise)) & (time_us > exp(_STALL) * median_us)
    at_full_rate = ~(stalls | _covered(deep, len(level)))
    full_work = np.median(work[at_full_rate]) if deep and at_full_rate.any() else 0

    def is_slow(span: slice) -> bool:
        margin = exp(_WORTH_NAMING)
        return bool(np.median(work[span]) * margin > full_work or np.median(time_us[span]) > median_us * margin)

    ordinary = ~(stalls | _covered(list(filter(is_slow, deep)), len(level)))
    edges = indices(np.diff(ordinary, prepend=True, append=True)).reshape(-1, 2)
    stretches = [slice(*each) for each in edges[edges[:, 1] - edges[:, 0] >= _SHORTEST].tolist()]
    stalls &= ~_covered(stretches, len(level))
    warm_up = _warm_up(ordinary, stretches) if from_the_start else None
    if warm_up:
        stalls[warm_up] = ordinary[warm_up] = False
        stretches = [span for span in stretches if span.start >= warm_up.stop]
    at_full_rate &= ordinary
    rate = work[at_full_rate].sum() / time_us[at_full_rate].sum() if at_full_rate.any() else np.exp(usual)
    return Slowness(float(rate), warm_up, stretches, stalls, ordinary)


def _blocks(level: Floats) -> Floats:
    """Rows of consecutive steps, enough to tell the usual rate and the noise."""
    size = int(np.clip(len(level) // 8, 1, _BLOCK))
    blocks = level[: len(level) // size * size].reshape(-1, size)
    return blocks[:: 1 + len(blocks) // 2**16]


def _drift(blocks: Floats) -> float:
    """The noise that lasts for many steps."""
    medians = np.median(blocks, axis=1)
    return _spread(medians[3:] - medians[:-3])


def _spread(differences: Floats) -> float:
    """The standard deviation of what they were taken between. Outliers do not move it."""
    return 1.4826 * float(np.median(np.abs(differences))) / sqrt(2) if len(differences) else 0


def _covered(spans: list[slice], length: int) -> Mask:
    mask = np.zeros(length, bool)
    for span in spans:
        mask[span] = True
    return mask


def _spans(shortfall: Floats, usual_shortfall: Floats, noise: float) -> Iterator[slice]:
    """Page's CUSUM test, both ways. Each step votes, by at most 1, so that no stall can make a stretch."""

    def votes(values: Floats) -> Floats:
        return np.clip((values - max(_SLOW, noise / 2)) / max(_SLOW / 2, 2 * noise), -1, 1)

    usual = votes(usual_shortfall)
    variance = np.mean(np.diff(usual) ** 2) / 2 if len(usual) > 1 else 0
    # By Wald's bound, usual steps then reach the majority in under one run of a thousand, however long.
    majority = max(_SHORTEST - 0.5, log(1000 * len(shortfall)) * variance / (2 * max(-usual.mean(), 0.1)))
    tally = np.concatenate([[0], np.cumsum(votes(shortfall))])
    falling, end = -tally, 0
    while (start := _turn(tally, end, majority)) is not None:
        end = _turn(falling, start, majority) or start + int(np.argmax(tally[start:]))
        yield slice(start, end)


def _turn(tally: Floats, start: int, height: float) -> int | None:
    """The lowest point from which the tally first rises by `height`."""
    length = _SCANNED
    while True:
        ahead = tally[start : start + length]
        if len(risen := indices(ahead - np.minimum.accumulate(ahead) > height)):
            return start + int(np.argmin(ahead[: risen[0]]))
        if len(ahead) < length:
            return None
        length *= 4


def _warm_up(ordinary: Mask, stretches: list[slice]) -> slice | None:
    """The slow steps at the start. One quick step may be among them, as between two compilations."""
    end = 0
    while end <= _LONGEST_WARM_UP and not ordinary[end : end + 2].all():
        end += 1
    if end > _LONGEST_WARM_UP:  # what lasts so long is a stretch like any other
        end = stretches[0].start if stretches and stretches[0].start <= _LONGEST_WARM_UP else 0
    return slice(0, end) if end else None
