"""The tables of a metered run."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchflops.analysis.metrics.meter.rates import rates
from torchflops.analysis.metrics.meter.verdict import joined
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field, Quantity
from torchflops.analysis.reports.formatting import flop_rate, long_time
from torchflops.analysis.reports.meter.results import MeterResults
from torchflops.analysis.reports.views.sheet import Sheet
from torchflops.analysis.reports.views.steps import MFU, MODEL_FLOPS, STAGE, TOKEN_RATE
from torchflops.columns import Array, Coded, Mask
from torchflops.errors import TorchflopsError
from torchflops.names import METER_VIEWS

_LONG_TIME = Quantity(float, "µs", long_time)
_FLOP_RATE = Quantity(float, "TFLOP/s", flop_rate)

RUN = Field("run", f.ORDINAL, "run", "Each start of the program is a run, counted from 0")
_STEPS = Field("steps", f.TALLY, "steps", "Their number")
_TIME = Field("time_us", _LONG_TIME, "time", "The steps' times, summed")
_STEP_TIME = Field("step_us", f.TIME, "step time", "The step's time on its slowest rank")
_MEDIAN_TIME = Field("step_us", f.TIME, "median step", "The median step's time")
_OWN_TIME = Field("own_us", f.TIME, "until backward", "From the step's start to its first backward pass")
_RATE = Field("tflops", _FLOP_RATE, "rate", "Model FLOPs over the steps' time")
_PEAK = Field("mfu_peak_tflops", _FLOP_RATE, "reference peak", "What MFU is taken against")
_BOUND = Field("mfu_bound", f.TEXT, "MFU bound", "`at most` on bounded FLOPs")
_WITHHELD = Field("mfu_withheld", f.TEXT, "MFU withheld", "Why there is no MFU")
_RANKS = Field("ranks", f.TALLY, "ranks", "The ranks whose rows are here")
_BEGAN = Field("began", f.TEXT, "began", "The start of the first step")
_FIRST = Field("first_step", f.ORDINAL, "from step", "The first step")
_LAST = Field("last_step", f.ORDINAL, "to step", "The last step")
_KIND = Field("kind", f.TEXT, "kind", "Warm-up or slow")
_OF_USUAL = Field("usual_pct", f.PERCENT, "of usual", "The rate against the run's usual one")
_LOST = Field("lost_us", _LONG_TIME, "lost", "The time beyond what the work takes at the usual rate")
_CULPRITS = Field("slow_ranks", f.TEXT, "slow ranks", "The ranks that held the others up in these steps")
_SLOW = Field("slow", f.TEXT, "slow", "Why the rank holds the others up, if it does")
_RATES = [
    *(_STEPS, Field("uncounted_steps", f.TALLY, "no count", "Steps without a FLOP count, which the rates leave out")),
    *(MODEL_FLOPS, f.FLOPS_BASIS, _TIME, _MEDIAN_TIME, _RATE, MFU, _BOUND, _PEAK, _WITHHELD, TOKEN_RATE),
]
_STRETCHES = [
    *(RUN, _KIND, _FIRST, _LAST, _STEPS, _BEGAN, _TIME, _RATE, MFU),
    *(Field("usual_tflops", _FLOP_RATE, "usual", "The run's usual rate"), _OF_USUAL, _LOST, _CULPRITS),
]
RUN_COLUMNS = [RUN, _BEGAN, _RANKS, _STEPS, _TIME, _MEDIAN_TIME, _RATE, MFU]
STRETCH_COLUMNS = [_FIRST, _LAST, _BEGAN, _TIME, _RATE, MFU, _OF_USUAL, _LOST, _CULPRITS]


class MeterView(NamedTuple):
    title: str
    build: Callable[[MeterResults], Sheet]
    shown: Sequence[Field]


def _sheet(rows: Sequence[Mapping[str, Any]], fields: Sequence[Field]) -> Sheet:
    return Sheet.of_rows([{field.name: row[field.name] for field in fields} for row in rows], fields, fields)


def _stages(results: MeterResults) -> Sheet:
    return _sheet(results.summary["stages"], [STAGE, *_RATES])


def _stretches(results: MeterResults) -> Sheet:
    rows = results.summary["warm_ups"] + results.summary["slow_stretches"]
    return _sheet(sorted(rows, key=lambda row: (row["run"], row["first_step"])), _STRETCHES)


def _ranks(results: MeterResults) -> Sheet:
    """In the stage that is judged."""
    parts = defaultdict(list)
    for run in results.runs:
        for rank, own in run.ranks.items():
            parts[rank].append(own.where(own.stage.isin(run.stage)))
    causes = {
        each["rank"]: each["cause"] + " for a while" * (not each["throughout"])
        for each in sorted(results.summary["slow_ranks"], key=lambda each: each["throughout"])
    }
    rows = []
    for rank in sorted(parts):
        if len(own := joined(parts[rank])):
            known = own.own_us[np.isfinite(own.own_us)]
            own_us = float(np.median(known)) if len(known) else None
            rows.append({"rank": rank, **rates(own), "own_us": own_us, "slow": causes.get(rank)})
    return _sheet(rows, [f.RANK, *_RATES, _OWN_TIME, _SLOW])


def _steps(results: MeterResults) -> Sheet:
    steps = joined([run.steps for run in results.runs])
    mfu_pct, has_tokens = steps.mfu_pct, np.isfinite(steps.tokens)
    bounded = steps.flops_basis.isin("upper_bound") & np.isfinite(mfu_pct)
    return Sheet(
        {
            f.STEP: steps.step,
            STAGE: steps.stage,
            MODEL_FLOPS: _integers(steps.model_flops, steps.model_flops >= 0),
            f.FLOPS_BASIS: steps.flops_basis,
            _STEP_TIME: steps.step_us,
            _RATE: steps.tflops,
            MFU: mfu_pct,
            Field("tokens", f.INTEGER, "tokens", "Summed over the ranks"): _integers(
                np.where(has_tokens, steps.tokens, 0).astype(np.int64), has_tokens
            ),
            TOKEN_RATE: 1e6 * steps.tokens / np.where(steps.step_us > 0, steps.step_us, np.nan),
            _PEAK: steps.mfu_peak_tflops,
            _BOUND: Coded(bounded, [None, "at most"]),
            _WITHHELD: steps.mfu_withheld,
            _OWN_TIME: steps.own_us,
            _RANKS: steps.ranks,
            RUN: np.repeat([run.number for run in results.runs], [len(run.steps) for run in results.runs]),
            Field("time", f.FACTOR, "time", "Unix seconds at the step's end"): steps.time,
        }
    )


def _integers(values: Array, known: Mask) -> Array:
    return values if known.all() else np.where(known, values, np.array(None))


_ALL = (
    MeterView("Stages", _stages, [STAGE, _STEPS, _TIME, _MEDIAN_TIME, _RATE, MFU, TOKEN_RATE]),
    MeterView("Slow stretches and warm-ups", _stretches, [RUN, _KIND, *STRETCH_COLUMNS]),
    MeterView("Ranks", _ranks, [f.RANK, _STEPS, MODEL_FLOPS, _MEDIAN_TIME, _OWN_TIME, _RATE, MFU, TOKEN_RATE, _SLOW]),
    MeterView("Steps", _steps, [RUN, f.STEP, STAGE, MODEL_FLOPS, _STEP_TIME, _RATE, MFU, TOKEN_RATE]),
)
_VIEWS = dict(zip(METER_VIEWS, _ALL, strict=True))


def meter_view(name: str) -> MeterView:
    if name not in _VIEWS:
        raise TorchflopsError(
            f"a meter's file has no view {name!r}; choose from {', '.join(_VIEWS)}, or `torchflops record` a trace"
        )
    return _VIEWS[name]
