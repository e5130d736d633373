"""Two runs lined up by operator and shape."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torchflops.analysis import views
from torchflops.analysis.ledger import summed
from torchflops.analysis.overview import judged_rows
from torchflops.analysis.render.formatting import scaled, time
from torchflops.analysis.render.layout import Block, Data, Line, grid
from torchflops.analysis.report import Report
from torchflops.columns import Coded
from torchflops.errors import TorchflopsError

_SHOWN = 20
_PROBLEM = ("precision", "m", "n", "k", "batch", "layout", "alpha", "beta")
_CASE = ("rank", "experiment", "device", *_PROBLEM, "threads", "cache", "mode", "transfer")
_PER = {
    "call": "for one call of each case that both ran (medians)",
    "step": "a step (median)",
    "run": "over each whole run, since both need steps to compare those",
}


@dataclass
class _Side:
    """One operator and shape in one run, for each step where the run has steps."""

    op: str | None
    category: str
    calls: float = 0
    duration_us: float = 0
    flops: float = 0
    math_us: float = 0
    ran_as: tuple[str, ...] = ()


def compare(before: Report, after: Report) -> Data:
    """Times are for one call of two benchmarks, one step of two runs that have steps, and otherwise the whole run."""
    per = next(
        (per for per, key in (("call", "bench"), ("step", "steps")) if before.summary[key] and after.summary[key]),
        "run",
    )
    with_shapes = all(report.job.summary.ledger.shape.test(bool).any() for report in (before, after))
    old, new = (_sides(report, per, with_shapes) for report in (before, after))
    rows = [_row(key[1], old.pop(key), new.pop(key)) for key in [key for key in old if key in new]]
    # Another precision, back end or compiler can change the operator and leave the work the same.
    unmatched = {(side.category, key[1]): key for key, side in new.items() if side.flops and key[1]}
    for key, side in list(old.items()):
        if side.flops and (twin := unmatched.pop((side.category, key[1] or ""), None)):
            rows.append(_row(key[1], old.pop(key), new.pop(twin)))
    rows += [_row(key[1], side, None) for key, side in old.items()] + [
        _row(key[1], None, side) for key, side in new.items()
    ]
    busy = _busy_us(before, after, per)
    moved = Counter[str]()
    for row in rows:
        if row["moved"]:
            moved[row["moved"]] += round(row["after_flops"])
    return {
        "per": per,
        "before_busy_us": busy[0],
        "after_busy_us": busy[1],
        "slowdown_pct": 100 * (busy[1] / busy[0] - 1) if busy[0] else None,
        "before_devices": [device["name"] for device in before.summary["devices"]],
        "after_devices": [device["name"] for device in after.summary["devices"]],
        "moved_flops": dict(moved),
        "operators": sorted(rows, key=lambda row: -abs(row["change_us"])),
    }


def check_comparable(before: Report, after: Report) -> None:
    """A gate must not pass or fail on times that mean different things."""
    if bool(before.summary["steps"]) != bool(after.summary["steps"]):
        raise TorchflopsError("--max-slowdown needs steps in both traces or in neither")
    old, new = _case_times(before), _case_times(after)
    if (old or new) and old.keys().isdisjoint(new):
        raise TorchflopsError("--max-slowdown on a benchmark needs another with some of the same cases")
    for report in (before, after):
        name = report.inputs[0]
        if not report.summary["totals"]["busy_us"] or any(each.lacks_kernels for each in report.job.summary.processes):
            raise TorchflopsError(f"--max-slowdown cannot judge {name}: it is empty, or kernels are missing from it")
        if report.job.gap or not (report.summary["complete"] or report.summary["steps"]):
            raise TorchflopsError(f"--max-slowdown cannot judge {name}: it is partial")


def _busy_us(before: Report, after: Report, per: str) -> list[float]:
    if per != "call":
        return [report.summary["steps" if per == "step" else "totals"]["busy_us"] for report in (before, after)]
    old, new = _case_times(before), _case_times(after)
    return [sum(times[case] for case in old.keys() & new.keys()) for times in (old, new)]


def _case_times(report: Report) -> dict[tuple[Any, ...], float]:
    rows = report.summary["bench"]["results"] if report.summary["bench"] else []
    return {tuple(row[name] for name in _CASE): row["median_us"] for row in rows if row.get("median_us")}


def _sides(report: Report, per: str, with_shapes: bool) -> dict[tuple[str | None, str | None], _Side]:
    job, per_step = report.job, per == "step"
    steps = sorted({step.number for process in job.summary.processes for step in process.steps})
    ledger = judged_rows((report.narrowed(step=steps) if per_step else report).job.summary.ledger)
    divisor = sum(len(process.steps) for process in job.summary.processes) if per_step else 1
    ledger = ledger if with_shapes else ledger.assign(shape=Coded.full(len(ledger), None))
    keys = ("op", "shape", "category", "unit", "precision")
    sides: dict[tuple[str | None, str | None], _Side] = {}
    for row in views.to_records(summed(ledger, *keys).select(*keys, "calls", "duration_ns", "math_ns", "flops")):
        side = sides.setdefault((row["op"], row["shape"]), _Side(row["op"], row["category"]))
        side.calls += row["calls"] / divisor
        side.duration_us += row["duration_ns"] / 1000 / divisor
        if row["flops"]:
            side.category = row["category"]
            side.flops += row["flops"] / divisor
            side.math_us += row["math_ns"] / 1000 / divisor
            side.ran_as = tuple(sorted({*side.ran_as, f"{row['unit']}/{row['precision']}"}))
    if per == "call":  # a benchmark chooses its own number of repeats
        for side in sides.values():
            calls, side.calls = side.calls or 1, 1
            side.duration_us /= calls
            side.flops /= calls
            side.math_us /= calls
    return sides


def _row(shape: str | None, old: _Side | None, new: _Side | None) -> Data:
    row: dict[str, Any] = {
        "op": next(side.op for side in (old, new) if side),
        "shape": shape,
        "after_op": new and new.op,
    }
    for name, side in (("before", old), ("after", new)):
        row |= {
            f"{name}_calls": side and side.calls,
            f"{name}_us": side and side.duration_us,
            f"{name}_flops": side and side.flops,
            f"{name}_tflops": side.flops / side.math_us / 1e6 if side and side.math_us else None,
            f"{name}_unit": (side and "+".join(sorted({each.split("/")[0] for each in side.ran_as}))) or None,
            f"{name}_precision": (side and "+".join(sorted({each.split("/")[1] for each in side.ran_as}))) or None,
        }
    comparable = old and new and old.calls and new.calls and new.duration_us
    units = row["before_unit"], row["after_unit"]
    return row | {
        "change_us": (row["after_us"] or 0) - (row["before_us"] or 0),
        "speedup": (old.duration_us / old.calls) / (new.duration_us / new.calls)
        if old and new and comparable
        else None,
        "moved": " -> ".join(units) if all(units) and units[0] != units[1] else None,
    }


def comparison_blocks(comparison: Data) -> list[Block]:
    devices = [", ".join(comparison[f"{side}_devices"]) for side in ("before", "after")]
    change = "" if comparison["slowdown_pct"] is None else f" ({comparison['slowdown_pct']:+.1f}%)"
    per = _PER[comparison["per"]]
    rows = comparison["operators"]
    blocks: list[Block] = [
        Line(" -> ".join(dict.fromkeys(devices)), style="heading"),
        Line(f"{time(comparison['before_busy_us'])} -> {time(comparison['after_busy_us'])}{change} {per}", "Busy"),
        *(
            Line(f"{scaled(flops)}FLOP: {move.replace('_', ' ').replace('cuda', 'CUDA')}", "Moved")
            for move, flops in comparison["moved_flops"].items()
        ),
        Line("Largest changes; the speed-up is for one call", style="heading"),
        grid(
            rows[:_SHOWN],
            "op shape before_us after_us change_us speedup before_precision after_precision moved",
            before_precision="was",
            after_precision="is",
        ),
    ]
    return blocks + [Line(f"{len(rows) - _SHOWN} more rows with --format csv", " ")] * (len(rows) > _SHOWN)
