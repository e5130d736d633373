"""A job's step takes as long as its slowest rank, and its MFU is all ranks' FLOPs over all ranks' peaks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchflops.analysis.formulas.work import BASES
from torchflops.analysis.metrics.mfu import BOUND_ABOVE_PEAK
from torchflops.columns import NONE, Array, Coded, Floats, Groups, Integers, Mask, Rows, Table
from torchflops.readers.meter.rows import MeterRows

_NO_PEAK = "no peak is known; give --mfu-peak or --hardware"
_TRUST: dict[str | None, int] = {basis: place for place, basis in enumerate(BASES)}


class MeteredSteps(Table):
    """Of a job, or of one rank. An absent number is NaN."""

    step: Integers
    stage: Coded[str | None]
    model_flops: Array
    """As in `MeterRows`."""
    work: Floats
    """The same in TFLOP/s times microseconds."""
    flops_basis: Coded[Any]
    step_us: Floats
    tokens: Floats
    mfu_peak_tflops: Floats
    """Absent where MFU is withheld."""
    mfu_withheld: Coded[str | None]
    own_us: Floats
    ranks: Integers
    time: Floats

    @property
    def counted(self) -> Mask:
        return np.isfinite(self.work)

    @property
    def tflops(self) -> Floats:
        return self.work / self.step_us

    @property
    def mfu_pct(self) -> Floats:
        return 100 * self.tflops / self.mfu_peak_tflops

    def where(self, wanted: Mask) -> "MeteredSteps":
        return self if wanted.all() else self[wanted]

    def withheld(self, rows: Mask, reason: str) -> "MeteredSteps":
        """Without MFU in these rows. An earlier reason stands."""
        if not rows.any():
            return self
        unexplained = rows & self.mfu_withheld.isin(None)
        return self.assign(
            mfu_peak_tflops=np.where(rows, np.nan, self.mfu_peak_tflops),
            mfu_withheld=self.mfu_withheld.replace(unexplained, Coded.full(1, reason)),
        )


def rank_steps(rows: MeterRows, peak: float | None) -> MeteredSteps:
    """`peak` replaces the file's, and with it the reasons that were about that peak."""
    counted = (rows.model_flops >= 0) & (rows.step_us > 0)
    steps = MeteredSteps(
        **{name: each for name, each in rows.columns.items() if name in MeteredSteps.declared()}
    ).assign(
        step=rows.step.astype(np.int64),
        work=np.where(counted, rows.model_flops.astype(float) / 1e6, np.nan),
        ranks=np.broadcast_to(np.int64(1), len(rows)),
    )
    if peak:
        about_the_peak = np.isnan(steps.mfu_peak_tflops) | steps.mfu_withheld.isin(BOUND_ABOVE_PEAK)
        reasons = steps.mfu_withheld.replace(counted & about_the_peak, Coded.full(1, None))
        steps = steps.assign(mfu_peak_tflops=np.full(len(steps), peak), mfu_withheld=reasons)
    steps = steps.withheld(~counted, "it has no FLOP count")
    steps = steps.withheld(~(steps.mfu_peak_tflops > 0) | ~steps.mfu_withheld.isin(None), _NO_PEAK)
    bounded = steps.flops_basis.isin("upper_bound")
    return steps.withheld(bounded & (steps.mfu_pct > 100), BOUND_ABOVE_PEAK) if bounded.any() else steps


def job_steps(ranks: Sequence[MeteredSteps]) -> tuple[MeteredSteps, list[Rows]]:
    """With the job's step for each row of each rank."""
    if len(ranks) == 1:
        return ranks[0], [np.arange(len(ranks[0]))]
    rows = MeteredSteps.concat(ranks)
    groups = Groups.of(
        rows.step, ~rows.stage.isin("eval"), np.concatenate([_evaluations_before(each) for each in ranks])
    )

    def total(values: Array) -> Array:
        return np.bincount(groups.ids, values)

    def highest(values: Floats) -> Floats:
        with np.errstate(invalid="ignore"):  # absent on one rank is absent for the job
            return groups.max(values)

    flops = rows.model_flops
    fits = int(flops.max()) * len(ranks) < 2**63
    reasons = rows.mfu_withheld.distinct()
    reason = groups.max(np.where(reasons.isin(None), NONE, reasons.codes))
    steps = MeteredSteps(
        step=rows.step[groups.first],
        stage=rows.stage[groups.first],
        model_flops=np.where(total(flops < 0) > 0, NONE, groups.sum(flops if fits else flops.astype(object))),
        work=total(rows.work),
        flops_basis=Coded(groups.max(rows.flops_basis.map(lambda basis: _TRUST.get(basis, 0)).array(int)), BASES),
        step_us=highest(rows.step_us),
        tokens=total(rows.tokens),
        mfu_peak_tflops=total(rows.mfu_peak_tflops),
        mfu_withheld=Coded(np.arange(len(reasons.values)), reasons.values).take(reason, None),
        own_us=highest(rows.own_us),
        ranks=np.bincount(groups.ids),
        time=highest(rows.time),
    )
    # Often one rank evaluates alone.
    if (partial := (steps.ranks < len(ranks)) & ~steps.stage.isin("eval")).any():
        steps = steps.withheld(partial, "not every rank recorded this step").assign(
            model_flops=np.where(partial, NONE, steps.model_flops),
            work=np.where(partial, np.nan, steps.work),
            tokens=np.where(partial, np.nan, steps.tokens),
        )
    return steps, np.split(groups.ids, np.cumsum([len(each) for each in ranks[:-1]]))


def _evaluations_before(steps: MeteredSteps) -> Integers:
    """Tells apart the evaluations that carry the number of one training step."""
    rows = np.arange(len(steps))
    first = np.maximum.accumulate(np.where(np.diff(steps.step, prepend=NONE) != 0, rows, 0))
    return np.where(steps.stage.isin("eval"), rows - first, 0)
