"""What changed between two runs: the step, its MFU and memory, and the rows that explain it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypedDict

from torchflops.analysis.metrics.ledger import judged_rows
from torchflops.analysis.reports.compare.cases import by_case
from torchflops.analysis.reports.compare.gate import busy_noise_pct, case_times, step_noise_pct
from torchflops.analysis.reports.compare.pairing import by_keys, by_operator, side_of
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.typical import Typical, typical_step
from torchflops.analysis.reports.views.catalogue import check_splits, views_named
from torchflops.analysis.reports.views.combined import split_ledger
from torchflops.analysis.reports.views.grouping import column_of
from torchflops.analysis.reports.views.sheet import Row, Sheet, Tree
from torchflops.columns import Coded
from torchflops.errors import TorchflopsError

Per = Literal["call", "step", "run"]


class ComparisonSummary(TypedDict):
    per: Per
    slowdown_pct: float | None
    """The larger growth, of busy time or of step time. One within its noise counts as 0."""
    slowdown_of: Literal["busy time", "step time"]
    before_busy_us: float
    after_busy_us: float
    busy_slowdown_pct: float | None
    busy_noise_pct: float
    before_step_us: float | None
    after_step_us: float | None
    step_slowdown_pct: float | None
    step_noise_pct: float | None
    """None where a step time is the profiler's, and so is not judged."""
    before_mfu_pct: float | None
    after_mfu_pct: float | None
    before_peak_allocated_bytes: int | None
    after_peak_allocated_bytes: int | None
    before_devices: list[str]
    after_devices: list[str]
    moved_flops: dict[str, int]
    categories: list[Row]
    operators: list[Row]


@dataclass(frozen=True)
class TwoRuns:
    """Times are for one call of two benchmarks, one step of two runs that have steps, and otherwise the whole run."""

    before: Results
    after: Results

    @cached_property
    def per(self) -> Per:
        both = self.before.summary, self.after.summary
        return (
            "call" if all(each["bench"] for each in both) else "step" if all(each["steps"] for each in both) else "run"
        )

    @cached_property
    def _typical(self) -> list[Typical]:
        return [typical_step(run) if self.per == "step" else Typical(run, 1) for run in (self.before, self.after)]

    def by(self, names: str | Sequence[str], tree: Tree) -> Sheet:
        views = views_named(names, tree)
        if [view.name for view in views] == ["shape"]:
            return self.operators
        if self.per == "call":
            raise TorchflopsError("two benchmarks are compared case by case, with no other view")
        check_splits(views, "compared", but_for="step")
        splits = [view.split for view in views if view.split]
        keys = list(dict.fromkeys(key for split in splits for key in split.keys))
        ledgers = [(judged_rows(split_ledger(run, splits, tree)), parts) for run, parts in self._typical]
        old, new = (side_of(ledger, list(map(column_of, keys)), parts) for ledger, parts in ledgers)
        return by_keys(old, new, keys)

    @cached_property
    def operators(self) -> Sheet:
        if self.per == "call":
            return by_case(self.before, self.after)
        ledgers = [(judged_rows(run.ledger), parts) for run, parts in self._typical]
        if not all(ledger.shape.test(bool).any() for ledger, _ in ledgers):
            ledgers = [(ledger.assign(shape=Coded.full(len(ledger), None)), parts) for ledger, parts in ledgers]
        return by_operator(*(side_of(ledger, ("op", "shape", "gemm"), parts) for ledger, parts in ledgers))

    @cached_property
    def summary(self) -> ComparisonSummary:
        runs, operators = (self.before, self.after), self.operators.rows()
        steps = [run.summary["steps"] if self.per == "step" else None for run in runs]
        is_own = all(step and step["unprofiled_step_us"] for step in steps)
        times = [
            step["unprofiled_step_us" if is_own else "step_us"] if step and step["idle_us"] is not None else None
            for step in steps
        ]
        busy = self._busy_us()
        growths = {"busy time": _growth(*busy), "step time": _growth(*times)}
        noises = {"busy time": busy_noise_pct(*runs), "step time": step_noise_pct(*runs) if is_own else None}
        judged = {
            name: growth * (abs(growth) > noise)
            for name, growth in growths.items()
            if growth is not None and (noise := noises[name]) is not None
        }
        moved = Counter[str]()
        for row in operators:
            if row["moved"]:
                moved[row["moved"]] += round(row["after_flops"])
        slowdown = max(judged.values(), default=None)
        return {
            "per": self.per,
            "slowdown_pct": slowdown,
            "slowdown_of": "busy time" if judged.get("busy time") == slowdown else "step time",
            "before_busy_us": busy[0],
            "after_busy_us": busy[1],
            "busy_slowdown_pct": growths["busy time"],
            "busy_noise_pct": noises["busy time"] or 0.0,
            "before_step_us": times[0],
            "after_step_us": times[1],
            "step_slowdown_pct": growths["step time"],
            "step_noise_pct": noises["step time"],
            "before_mfu_pct": steps[0] and steps[0]["mfu_pct"],
            "after_mfu_pct": steps[1] and steps[1]["mfu_pct"],
            "before_peak_allocated_bytes": self.before.summary["memory"]["peak_allocated_bytes"],
            "after_peak_allocated_bytes": self.after.summary["memory"]["peak_allocated_bytes"],
            "before_devices": [device["name"] for device in self.before.summary["devices"]],
            "after_devices": [device["name"] for device in self.after.summary["devices"]],
            "moved_flops": dict(moved),
            "categories": [] if self.per == "call" else self._categories(is_own),
            "operators": operators,
        }

    def _busy_us(self) -> list[float]:
        if self.per != "call":
            return [
                ((self.per == "step" and run.summary["steps"]) or run.summary["totals"])["busy_us"]
                for run in (self.before, self.after)
            ]
        old, new = case_times(self.before), case_times(self.after)
        return [sum(times[case] for case in old if case in new) for times in (old, new)]

    def _categories(self, with_idle: bool) -> list[Row]:
        """Busy time, so that the changes add up to that of the step."""
        old, new = (
            {
                row["category"]: row["busy_us"]
                for row in run.summary["typical_categories" if self.per == "step" else "categories"]
            }
            for run, _ in self._typical
        )
        rows = [
            {"category": name, "before_us": old.get(name, 0.0), "after_us": new.get(name, 0.0)}
            | {"change_us": new.get(name, 0) - old.get(name, 0)}
            for name in old | new
            if with_idle or name != "idle"
        ]
        return sorted(rows, key=lambda row: -abs(row["change_us"]))


def _growth(before: float | None, after: float | None) -> float | None:
    return 100 * (after / before - 1) if before and after is not None else None
