"""Puts the summary of a metered run together."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np

from torchflops.analysis.metrics.job import number_ranges
from torchflops.analysis.metrics.meter.rates import rates, ratio, tally
from torchflops.analysis.metrics.meter.runs import MeteredJob
from torchflops.analysis.metrics.meter.steps import MeteredSteps
from torchflops.analysis.metrics.meter.verdict import JudgedRun, joined
from torchflops.analysis.reports.meter.records import (
    MeterSummary,
    RunRecord,
    SlowRank,
    Span,
    StageRecord,
    Stalls,
    Stretch,
)
from torchflops.columns import Rows

_RECURRING_SHARE = 0.6
_LAST_SECOND = 2**37  # of those that a date can be given for


def summary_of(job: MeteredJob, runs: list[JudgedRun]) -> MeterSummary:
    steps = joined([run.steps for run in runs])
    slow_ranks, stretches = [], []
    for run in runs:
        always = {each["rank"]: each for each in run.stragglers(run.ordinary)}
        slow_ranks += [SlowRank(**_span(run, np.array([0, -1])), **each, throughout=True) for each in always.values()]
        for stretch, rows in _stretches(run):
            if stretch["kind"] == "slow":
                # A rank that is always slow explains a stretch only if it was slower still.
                culprits = [
                    each
                    for each in run.stragglers(rows)
                    if each["rank"] not in always or each["excess_us"] > 2 * always[each["rank"]]["excess_us"]
                ]
                stretch["slow_ranks"] = number_ranges(sorted(each["rank"] for each in culprits)) or None
                slow_ranks += [SlowRank(**_span(run, rows), **each, throughout=False) for each in culprits]
            stretches.append(stretch)
    return {
        "source": "meter",
        "complete": not any(run.missing for run in job.runs),
        "time_us": float(steps.step_us.sum()),
        "stages": _stages(steps),
        "runs": [_run(run, job.runs[run.number].missing) for run in runs],
        "slow_stretches": [each for each in stretches if each["kind"] == "slow"],
        "warm_ups": [each for each in stretches if each["kind"] == "warm-up"],
        "stalls": _stalls(runs),
        "slow_ranks": slow_ranks,
        "notes": job.notes,
    }


def _stages(steps: MeteredSteps) -> list[StageRecord]:
    """Training first, and then by their time."""
    found: list[StageRecord] = []
    for stage in steps.stage.distinct().values:
        own = steps.where(steps.stage.isin(stage))
        counted = own.counted
        uncounted, unrated = tally(own.mfu_withheld[~counted]), tally(own.mfu_withheld[counted])
        uncounted_steps_us = float(own.step_us[~counted].sum())
        found.append(
            StageRecord(
                stage=stage, **rates(own), uncounted=uncounted, uncounted_steps_us=uncounted_steps_us, unrated=unrated
            )
        )
    return sorted(found, key=lambda each: (each["stage"] != "train", -each["time_us"]))


def _span(run: JudgedRun, rows: Rows) -> Span:
    return {"run": run.number, "first_step": int(run.steps.step[rows[0]]), "last_step": int(run.steps.step[rows[-1]])}


def _began(run: JudgedRun, row: int) -> str:
    seconds = np.clip(run.steps.time[row] - run.steps.step_us[row] / 1e6, 0, _LAST_SECOND)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _run(run: JudgedRun, missing: list[int]) -> RunRecord:
    return {
        **_span(run, np.array([0, -1])),
        "stage": run.stage,
        "began": _began(run, 0),
        "ranks": len(run.ranks),
        "world_size": run.world_size,
        "missing_ranks": missing,
        **rates(run.steps.where(run.steps.stage.isin(run.stage))),
        "usual_tflops": run.slowness.usual_tflops if run.slowness else None,
    }


def _stretches(run: JudgedRun) -> Iterator[tuple[Stretch, Rows]]:
    if not (found := run.slowness):
        return
    for index, rows in enumerate(run.spans):
        own = run.steps[rows]
        work, time_us = float(own.work.sum()), float(own.step_us.sum())
        stretch: Stretch = {
            **_span(run, rows),
            "kind": "warm-up" if found.warm_up and not index else "slow",
            "steps": len(rows),
            "began": _began(run, rows[0]),
            "time_us": time_us,
            "tflops": work / time_us,
            "mfu_pct": ratio(own.work, own.mfu_peak_tflops * own.step_us, 100),
            "usual_tflops": found.usual_tflops,
            "usual_pct": 100 * work / time_us / found.usual_tflops,
            "lost_us": time_us - work / found.usual_tflops,
            "slow_ranks": None,
        }
        yield stretch, rows


def _stalls(runs: list[JudgedRun]) -> Stalls | None:
    found = [
        (run.number, run.steps[run.judged[run.slowness.stalls]], run.slowness.usual_tflops)
        for run in runs
        if run.slowness and run.slowness.stalls.any()
    ]
    if not found:
        return None
    gaps = np.concatenate([np.diff(own.step) for _, own, _ in found])
    gap = int(np.median(gaps)) if len(gaps) > 1 else 0
    number, worst, _ = max(found, key=lambda each: each[1].step_us.max())
    return {
        "count": sum(len(own) for _, own, _ in found),
        "every": gap if gap > 1 and np.mean(gaps == gap) >= _RECURRING_SHARE else None,
        "lost_us": float(sum((own.step_us - own.work / usual).sum() for _, own, usual in found)),
        "worst_run": number,
        "worst_step": int(worst.step[np.argmax(worst.step_us)]),
        "worst_us": float(worst.step_us.max()),
    }
