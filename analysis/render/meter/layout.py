"""What the report on a metered run says, as blocks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from torchflops.analysis.render.blocks import Block, Grid, Line, first_rows, grid
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.formatting import flop_rate, long_time, percent, significant, time, times
from torchflops.analysis.reports.meter.records import MeterSummary, SlowRank, Span, StageRecord
from torchflops.analysis.reports.meter.results import MeterResults
from torchflops.analysis.reports.meter.views import RUN, RUN_COLUMNS, STRETCH_COLUMNS, MeterView, meter_view
from torchflops.errors import plural

_MOST_LISTED = 8
_MOST_REASONS = 3
_CHECKPOINTS_APART = 20
_CAUSES = {
    "slower": "is slower at the same work",
    "more work": "has more work",
    "more work and slower": "has more work, and is slower at it too",
    "unknown": "takes longer",
}


def meter_blocks(summary: MeterSummary) -> list[Block]:
    blocks: list[Block] = [
        Line(heading(summary), style="heading"),
        _grid(summary["stages"], meter_view("stage").shown),
        *_mfu(summary["stages"]),
        *(_uncounted(stage) for stage in summary["stages"] if stage["uncounted_steps"]),
        *_warm_up(summary),
        *_stalls(summary),
    ]
    if len(runs := summary["runs"]) > 1:
        last = f", the last {_MOST_LISTED}" * (len(runs) > _MOST_LISTED)
        blocks += [Line(f"Runs{last}", style="heading"), _grid(runs[-_MOST_LISTED:], RUN_COLUMNS)]
    return [*blocks, *_stretches(summary), *_slow_ranks(summary)]


def view_blocks(results: MeterResults, view: MeterView, most: int) -> list[Block]:
    return first_rows(view.build(results), view.shown, most) or [Line(f"{view.title}: none.")]


def heading(summary: MeterSummary) -> str:
    runs = summary["runs"]
    steps, ranks = sum(stage["steps"] for stage in summary["stages"]), max(run["ranks"] for run in runs)
    return (
        f"{plural(steps, 'metered step')} in {long_time(summary['time_us'])}"
        + f", on {ranks:,} ranks" * (ranks > 1)
        + f", in {len(runs):,} runs" * (len(runs) > 1)
        + "  [partial]" * (not summary["complete"])
    )


def step_range(span: Span) -> str:
    first, last = span["first_step"], span["last_step"]
    return f"step {first}" if first == last else f"steps {first}-{last}"


def _grid(records: Sequence[Mapping[str, Any]], columns: Sequence[Field]) -> Grid:
    return grid(list(map(dict, records)), columns)


def _in_run(summary: MeterSummary, run: int) -> str:
    return f" of run {run}" * (len(summary["runs"]) > 1)


def _lost(summary: MeterSummary, lost_us: float) -> str:
    return f"{long_time(lost_us)} lost ({percent(100 * lost_us / summary['time_us'])} of the time)"


def _noun(stage: StageRecord) -> str:
    return f"{stage['stage'] or ''} step".strip()


def _mfu(stages: list[StageRecord]) -> Iterator[Line]:
    for stage in stages:
        if stage["mfu_pct"] is not None and (stage is stages[0] or stage["mfu_bound"]):
            rated = stage["steps"] - stage["uncounted_steps"] - sum(stage["unrated"].values())
            text = (
                f"{stage['mfu_bound'] or ''} {significant(stage['mfu_pct'])}% of "
                f"{flop_rate(stage['mfu_peak_tflops'] or 0)}, over {plural(rated, _noun(stage))}"
            )
            yield Line(text.strip() + "; some FLOPs are an upper bound" * bool(stage["mfu_bound"]), "MFU")
    unrated = sum((Counter(stage["unrated"]) for stage in stages), Counter[str]())
    for reason, count in unrated.most_common(_MOST_REASONS):
        yield Line(f"withheld for {plural(count, 'step')}: {reason}", "MFU")


def _uncounted(stage: StageRecord) -> Line:
    count = stage["uncounted_steps"]
    reasons = [
        reason if each == count else f"{reason} ({each:,})"
        for reason, each in islice(stage["uncounted"].items(), _MOST_REASONS)
    ]
    more = "; more with --format json" * (len(stage["uncounted"]) > _MOST_REASONS)
    steps = f"{plural(count, _noun(stage))} ({long_time(stage['uncounted_steps_us'])})"
    return Line(f"{steps}, left out of the FLOP rates: {'; '.join(reasons)}{more}", "No count")


def _warm_up(summary: MeterSummary) -> Iterator[Line]:
    if found := summary["warm_ups"]:
        where = step_range(found[0]) + _in_run(summary, found[0]["run"])
        where = where if len(found) == 1 else f"{sum(each['steps'] for each in found):,} steps of {len(found):,} runs"
        yield Line(f"{where}: {_lost(summary, sum(each['lost_us'] for each in found))}", "Warm-up")


def _stalls(summary: MeterSummary) -> Iterator[Line]:
    if not (stalls := summary["stalls"]):
        return
    worst = f"step {stalls['worst_step']}{_in_run(summary, stalls['worst_run'])} took {long_time(stalls['worst_us'])}"
    if stalls["count"] == 1:
        yield Line(f"{worst}: {_lost(summary, stalls['lost_us'])}", "Stalls")
    else:
        every = f", every {stalls['every']:,} steps" if stalls["every"] else ""
        every += ", as when a checkpoint is saved" * ((stalls["every"] or 0) >= _CHECKPOINTS_APART)
        yield Line(
            f"{stalls['count']:,} steps{every}: {_lost(summary, stalls['lost_us'])}; at worst, {worst}", "Stalls"
        )


def _stretches(summary: MeterSummary) -> Iterator[Block]:
    found, usual = summary["slow_stretches"], [run["usual_tflops"] for run in summary["runs"] if run["usual_tflops"]]
    if not found:
        yield Line("No slow stretch" if usual else "Slow stretches cannot be told without FLOP counts", style="heading")
        return
    against = f"the usual {flop_rate(usual[0])}" if len(usual) == 1 else "each run's usual rate"
    lost = _lost(summary, sum(each["lost_us"] for each in found))
    yield Line(f"{plural(len(found), 'slow stretch', 'slow stretches')}, against {against}: {lost}", style="heading")
    worst = sorted(found, key=lambda each: -each["lost_us"])[:_MOST_LISTED]
    worst.sort(key=lambda each: (each["run"], each["first_step"]))
    yield _grid(worst, [RUN] * (len(summary["runs"]) > 1) + STRETCH_COLUMNS)
    if len(found) > len(worst):
        yield Line(f"{len(found) - len(worst):,} that lost less with --by stretch")


def _slow_ranks(summary: MeterSummary) -> Iterator[Line]:
    if all(run["ranks"] == 1 for run in summary["runs"]):
        return
    found = sorted(
        summary["slow_ranks"], key=lambda each: -each["excess_us"] * (each["last_step"] - each["first_step"])
    )
    yield Line("Slow ranks" if found else "No slow rank found", style="heading")
    for each in found[:_MOST_LISTED]:
        yield Line(_slow_rank(each, _in_run(summary, each["run"])), f"rank {each['rank']}")
    if len(found) > _MOST_LISTED:
        yield Line(f"{len(found) - _MOST_LISTED:,} more with --format json")


def _slow_rank(rank: SlowRank, in_run: str) -> str:
    when = f" in all{in_run}" * bool(in_run) if rank["throughout"] else f" in {step_range(rank)}{in_run}"
    what = "its data loading and forward pass take" if rank["judged_by"] == "own_us" else "its step takes"
    work = f", for {times(rank['work_ratio'])} the FLOPs" if rank["work_ratio"] else ""
    return (
        f"{_CAUSES[rank['cause']]}{when}: {what} {times(rank['time_ratio'])} as long as the others' "
        f"(+{time(rank['excess_us'])}){work}"
    )
