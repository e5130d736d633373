"""All work over all time, for any set of steps."""

from typing import TypedDict

import numpy as np

from torchflops.analysis.formulas.work import BASES, Basis
from torchflops.analysis.metrics.meter.steps import MeteredSteps
from torchflops.analysis.metrics.utilisation import Bound
from torchflops.columns import Array, Coded, Floats


class Rates(TypedDict):
    """Each rate is over the steps that have it."""

    steps: int
    uncounted_steps: int
    model_flops: int | None
    flops_basis: Basis
    time_us: float
    step_us: float
    """The median."""
    tflops: float | None
    mfu_pct: float | None
    mfu_bound: Bound | None
    mfu_peak_tflops: float | None
    mfu_withheld: str | None
    tokens_per_second: float | None


def rates(steps: MeteredSteps) -> Rates:
    counted, work, time_us = steps.counted, steps.work, steps.step_us
    bases = steps.flops_basis[counted].used().values
    basis = max((each for each in BASES if each in bases), key=BASES.index, default="exact" if bases else "unknown")
    mfu_pct = ratio(work, steps.mfu_peak_tflops * time_us, 100)
    return {
        "steps": len(steps),
        "uncounted_steps": int(np.count_nonzero(~counted)),
        "model_flops": _exact_sum(steps.model_flops[counted]) if counted.any() else None,
        "flops_basis": basis,
        "time_us": float(time_us.sum()),
        "step_us": float(np.median(time_us)),
        "tflops": ratio(work, time_us),
        "mfu_pct": mfu_pct,
        "mfu_bound": "at most" if mfu_pct is not None and basis == "upper_bound" else None,
        "mfu_peak_tflops": ratio(steps.mfu_peak_tflops * time_us, time_us),
        "mfu_withheld": next(iter(tally(steps.mfu_withheld)), None) if mfu_pct is None else None,
        "tokens_per_second": ratio(steps.tokens, time_us, 1e6),
    }


def ratio(amounts: Floats, bases: Floats, scale: float = 1) -> float | None:
    """Of the sums, over the rows that have both."""
    known = np.isfinite(amounts) & np.isfinite(bases)
    if not known.all():
        amounts, bases = amounts[known], bases[known]
    return float(scale * amounts.sum() / base) if (base := bases.sum()) > 0 else None


def tally(texts: Coded[str | None]) -> dict[str, int]:
    """The commonest first."""
    texts = texts.distinct()
    counts = zip(texts.values, np.bincount(texts.codes).tolist(), strict=True)
    return {text: count for text, count in sorted(counts, key=lambda each: -each[1]) if text}


def _exact_sum(counts: Array) -> int:
    """In halves, which cannot wrap."""
    return (int((counts >> 32).sum()) << 32) + int((counts & (2**32 - 1)).sum())
