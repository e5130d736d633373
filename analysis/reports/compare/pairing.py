"""Lines up the rows of two runs: by a view's keys, or operator by operator where the operators may differ."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from math import isclose
from typing import Any

from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.metrics.ledger import above_peak_by_a_bound, summed
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.views.grouping import column_of
from torchflops.analysis.reports.views.sheet import Row, Sheet

_AMOUNTS = ("calls", "duration_ns", "math_ns", "flops")
_CALLS = f.Quantity(float, None, lambda value: f"{value:,.4g}" if value < 1000 else f"{value:,.0f}")
_WORK = f.Quantity(float, "FLOP", f.WORK.text)
_MEMORY_BOUND = ("elementwise", "reduction and norm", "copies", "other")
_NAMED_OPERATORS = 2
BEFORE, AFTER = (
    {
        "calls": Field(f"{side}_calls", _CALLS, f"calls {side}", f"Operator calls in the {run} run"),
        "us": Field(f"{side}_us", f.TIME, side, f"Time in the {run} run"),
        "flops": Field(f"{side}_flops", _WORK, f"FLOP {side}", f"FLOPs in the {run} run"),
        "tflops": Field(f"{side}_tflops", f.RATE, f"TFLOP/s {side}", f"The rate in the {run} run"),
        "unit": Field(f"{side}_unit", f.TEXT, f"unit {side}", f"Where the arithmetic ran in the {run} run"),
        "precision": Field(f"{side}_precision", f.TEXT, verb, f"The precision in the {run} run"),
    }
    for side, run, verb in (("before", "first", "was"), ("after", "second", "is"))
)
AFTER_OP = Field("after_op", f.TEXT, "op after", "The operator that did this work in the second run")
CHANGE = Field("change_us", f.TIME, "change", "The second run's time less the first's")
SPEEDUP = Field("speedup", f.RATIO, "speed-up", "The first run's time over the second's; for one operator, of one call")
_MOVE = f.Quantity(str, None, lambda move: move.replace("_", " ").replace("cuda", "CUDA").replace("cpu", "CPU"))
MOVED = Field("moved", _MOVE, "moved", "From which unit to which, if it changed")
MEASURES = [*BEFORE.values(), *AFTER.values(), CHANGE, SPEEDUP, MOVED]

Pair = tuple[list[Row], list[Row]]


def side_of(ledger: Ledger, keys: Sequence[str], parts: int) -> list[Row]:
    names = list(dict.fromkeys((*keys, "unit", "precision", "category")))
    table = summed(ledger, *names)
    table = table.assign(math_ns=table.math_ns * ~above_peak_by_a_bound(table))  # which leaves out their rate
    return [row | {name: row[name] / parts for name in _AMOUNTS} for row in table.select(*names, *_AMOUNTS).records()]


def by_keys(old: list[Row], new: list[Row], keys: Sequence[Field]) -> Sheet:
    pairs = grouped_by((old, new), lambda row: tuple(row[column_of(key)] for key in keys))
    rows = [
        dict(zip((key.name for key in keys), names, strict=True)) | measures_of(pair) for names, pair in pairs.items()
    ]
    return sheet_of(rows, keys)


def by_operator(old: list[Row], new: list[Row]) -> Sheet:
    """Another precision, back end or compiler can change the operators and leave the work the same."""
    rows: list[Row] = []
    left: list[Pair] = []
    # A call's helper kernels stay with it.
    works = {_call(row): _work(row) for row in (*old, *new) if row["flops"]}
    for pair in grouped_by((old, new), lambda row: works.get(_call(row)) or _call(row)).values():
        calls = grouped_by(pair, _call).values()
        kept = [each for each in calls if all(each) and (len(calls) == 1 or _are_as_often(each))]
        rest = joined(each for each in calls if not any(each is other for other in kept))
        rows += map(_operator_row, kept + [rest] * all(rest))
        left += [rest] * (not all(rest))
    counted = {op for op, _ in works}
    for key in lambda row: row["op"] if row["op"] in counted else _call(row), _kind:
        pairs = grouped_by(joined(left), key).values()
        rows += (_operator_row(pair) for pair in pairs if all(pair))
        left = [pair for pair in pairs if not all(pair)]
    return sheet_of([*rows, *map(_operator_row, grouped_by(joined(left), _call).values())], [f.OP, f.SHAPE, AFTER_OP])


def _call(row: Row) -> tuple[str | None, str | None]:
    return row["op"], row["shape"]


def _work(row: Row) -> Hashable:
    """A compiler may compute a product's transpose."""
    gemm = row["gemm"]
    return (row["category"], (gemm.batch, *sorted(gemm[1:])) if gemm else row["shape"]) if row["shape"] else None


def _kind(row: Row) -> str:
    return "memory-bound" if row["category"] in _MEMORY_BOUND and not row["flops"] else str(row["category"])


def _are_as_often(pair: Pair) -> bool:
    return isclose(*(sum(row["calls"] for row in side) for side in pair))


def joined(pairs: Iterable[Pair]) -> Pair:
    old, new = list[Row](), list[Row]()
    for pair in pairs:
        old += pair[0]
        new += pair[1]
    return old, new


def grouped_by(sides: Pair, key: Callable[[Row], Any]) -> dict[Any, Pair]:
    pairs = defaultdict[Any, Pair](lambda: ([], []))
    for index, side in enumerate(sides):
        for row in side:
            pairs[key(row)][index].append(row)
    return pairs


def _operator_row(pair: Pair) -> Row:
    def operators(side: list[Row]) -> str | None:
        names = list(dict.fromkeys(row["op"] for row in _longest_first(side)))
        return (
            f"{len(names)} {_kind(side[0])} operators"
            if len(names) > _NAMED_OPERATORS
            else " + ".join(filter(None, names)) or None
        )

    both = _longest_first(pair[0] + pair[1])
    is_one_work = len({_work(row) for row in both if row["flops"]} or {row["shape"] for row in both}) == 1
    is_one_call = all(len(set(map(_call, side))) == 1 for side in pair)
    named = {"op": operators(pair[0] or pair[1]), "shape": both[0]["shape"] if is_one_work else "several shapes"}
    return named | {"after_op": operators(pair[1])} | measures_of(pair, for_one_call=is_one_call and is_one_work)


def _longest_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row["duration_ns"])


def measures_of(pair: Pair, for_one_call: bool = False) -> Row:
    old, new = (dict(_totals(side)) if side else {} for side in pair)
    row = {
        field.name: side.get(name) for side, fields in ((old, BEFORE), (new, AFTER)) for name, field in fields.items()
    }
    calls = new["calls"] / old["calls"] if for_one_call and old["calls"] and new["calls"] else 1
    units = old.get("unit"), new.get("unit")
    return row | {
        "change_us": new.get("us", 0) - old.get("us", 0),
        "speedup": calls * old["us"] / new["us"] if old and new.get("us") else None,
        "moved": f"{units[0]} -> {units[1]}" if all(units) and units[0] != units[1] else None,
    }


def _totals(side: list[Row]) -> Iterator[tuple[str, Any]]:
    calls, duration_ns, math_ns, flops = (sum(row[name] for row in side) for name in _AMOUNTS)
    rated = sum(row["flops"] for row in side if row["math_ns"])
    yield from {"calls": calls, "us": duration_ns / 1000, "flops": flops}.items()
    yield "tflops", rated / math_ns / 1000 if math_ns else None
    for name in "unit", "precision":
        yield name, "+".join(sorted({row[name] for row in side if row["flops"]})) or None


def sheet_of(rows: list[Row], keys: Sequence[Field]) -> Sheet:
    fields = [*keys, *MEASURES]
    return Sheet.of_rows(sorted(rows, key=lambda row: -abs(row["change_us"])), fields, fields)
