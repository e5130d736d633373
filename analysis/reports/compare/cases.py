"""Lines up two benchmarks case by case."""

from torchflops.analysis.metrics.bench import BenchRow, case_of
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.compare.pairing import AFTER_OP, Pair, grouped_by, joined, measures_of, sheet_of
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.views.sheet import Row, Sheet

_TELLING_APART = ("rank", "device", "layout", "alpha", "beta", "threads", "cache", "mode", "transfer")


def timed_cases(run: Results) -> list[BenchRow]:
    return [row for row in (run.summary["bench"] or {"results": []})["results"] if row.get("median_us")]


def by_case(before: Results, after: Results) -> Sheet:
    """A case without its like pairs with one that differs only in precision, if each run has just one such."""
    old, new = ([_as_a_side(row) for row in timed_cases(run)] for run in (before, after))
    pairs = list(grouped_by((old, new), case_of).values())
    left, pairs = joined(each for each in pairs if not all(each)), list(filter(all, pairs))
    for pair in grouped_by(left, lambda row: case_of(row | {"precision": None})).values():
        pairs += [pair] if list(map(len, pair)) == [1, 1] else grouped_by(pair, case_of).values()
    differing = [name for name in _TELLING_APART if len({row[name] for row in old + new}) > 1]
    return sheet_of([_named(pair, differing) | measures_of(pair) for pair in pairs], [f.OP, f.SHAPE, AFTER_OP])


def _as_a_side(row: BenchRow) -> Row:
    time_ns = 1000 * row["median_us"]
    return row | {"calls": 1, "duration_ns": time_ns, "math_ns": time_ns * bool(row["flops"])}


def _named(pair: Pair, differing: list[str]) -> Row:
    case = (pair[0] or pair[1])[0]
    sizes = "x".join(str(case[name]) for name in ["batch"] * ((case["batch"] or 1) > 1) + [*"mnk"] if case[name])
    shape = ", ".join([sizes, *(f"{name} {case[name]}" for name in differing if case[name] is not None)])
    return {"op": case["experiment"], "shape": shape, "after_op": case["experiment"] if pair[1] else None}
