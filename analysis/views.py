"""The tables that users ask for with `--by`. A missing number is NaN or None."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from torchflops.analysis.gap import kernel_parts
from torchflops.analysis.join.context import PHASES
from torchflops.analysis.join.counters import COUNTED_PAIRS
from torchflops.analysis.ledger import known_flops, peak_pct, ratio, summed, tflops
from torchflops.analysis.summary import Summary
from torchflops.columns import NONE, Array, Coded, Column, Groups, Table, apply


def from_records(records: Sequence[dict[str, Any]], names: Sequence[str] = ()) -> Table:
    """`names` are the columns of an empty table."""
    columns = dict.fromkeys(name for record in records for name in record) or names
    return Table(**{name: np.fromiter((each.get(name) for each in records), object, len(records)) for name in columns})


def values_of(column: Column) -> list[Any]:
    """Python values, with None for a missing one."""
    if isinstance(column, Coded) or column.dtype.kind != "f":
        return list(column.tolist())
    values: list[Any] = np.where(np.isnan(column), np.array(None), column).tolist()
    return values


def to_records(table: Table) -> list[dict[str, Any]]:
    columns = table.columns
    return [dict(zip(columns, row, strict=True)) for row in zip(*map(values_of, columns.values()), strict=True)]


def _or_none(values: Array, known: Array) -> Array:
    return np.where(known, values.astype(object), np.array(None))


def _measures(table: Table) -> dict[str, Column]:
    known = np.not_equal(flops := known_flops(table), np.array(None))
    sized = (table.bytes_ns > 0) & (2 * table.bytes_ns >= table.duration_ns)  # a few helpers do not speak for a row
    return {
        "flops": flops,
        "flops_basis": table.basis,
        "duration_us": table.duration_ns / 1000,
        "tflops": tflops(table),
        "peak_pct": peak_pct(table),
        "epilogue_flops": _or_none(table.epilogue_flops, known),
        "recomputed_flops": _or_none(table.recomputed_flops, known),
        "executed_flops": _or_none(table.executed_flops, (table.unestimated == 0) & (table.executed_flops != 0)),
        "profiler_flops": _or_none(table.profiler_flops, np.full(len(table), table.profiler_flops.any())),
        "bytes": _or_none(np.rint(table.bytes.clip(0, 2**62)).astype(np.int64), sized),
        "gbs": ratio(table.bytes, table.bytes_ns * sized),
    }


def _grouped(ledger: Table, *keys: str, extra: Callable[[Table], dict[str, Column]] = lambda _: {}) -> Table:
    table = summed(ledger, *keys)
    view = table.select(*keys).assign(
        launches=table.launches,
        **_measures(table),
        flops_pct=ratio(
            table.flops, float(table.flops.sum()) * ~(table.basis.isin("unknown") & (table.flops == 0)), 100
        ),
        time_pct=ratio(table.duration_ns, np.full(len(table), table.duration_ns.sum()), 100),
        uncounted_us=table.unknown_ns / 1000,
        **extra(table),
    )
    return view[np.argsort(-table.duration_ns, kind="stable")]


def _with_helpers(table: Table) -> dict[str, Column]:
    return {"calls": table.calls, "tflops_with_helpers": ratio(table.flops, table.call_ns, 1e-3)}


def _by_call(ledger: Table) -> Table:
    return ledger.assign(unit=ledger.call_unit, precision=ledger.call_precision)


def precision_view(ledger: Table) -> Table:
    """The fastest first. Two rows share a precision only where their peaks differ."""
    speedups = _speedups(ledger)

    def extra(table: Table) -> dict[str, Column]:
        found = apply(lambda *key: speedups.get(key, np.nan), table.device, table.unit, table.precision)
        return {"speedup": found.array(float), "peak_tflops": table.peak.map(lambda each: each or np.nan).array(float)}

    view = _grouped(ledger, "unit", "precision", "device", "peak", extra=extra)
    view = view.assign(device=view.device.map(lambda device: device.name))
    order = np.lexsort((np.nan_to_num(-view.tflops, nan=np.inf), view.device.distinct().codes))
    return view.select(*(name for name in view.columns if name != "peak"))[order]


def _speedups(ledger: Table) -> dict[tuple[Any, str, str], float]:
    """Against fp32 on the CUDA cores or the CPU, where both spent most of their FLOPs on the same shapes."""
    real = ledger[(ledger.math_ns > 0) & ~ledger.dtype.test(lambda dtype: dtype and dtype.startswith("complex"))]
    shapes: dict[tuple[Any, str, str], dict[str, tuple[int, int]]] = {}
    for row in to_records(
        summed(real, "device", "unit", "precision", "shape").select(
            "device", "unit", "precision", "shape", "flops", "math_ns"
        )
    ):
        shapes.setdefault((row["device"], row["unit"], row["precision"]), {})[row["shape"]] = (
            row["flops"],
            row["math_ns"],
        )
    speedups = {}
    for key, own in shapes.items():
        base = shapes.get((key[0], "cuda_core" if key[0].is_gpu else "cpu", "fp32"), {})
        common = [shape for shape in own if shape and shape in base and base[shape][0]]
        if common and all(
            2 * sum(side[each][0] for each in common) > sum(f for f, _ in side.values()) for side in (own, base)
        ):
            at_base_rate = sum(own[each][0] * base[each][1] / base[each][0] for each in common)
            speedups[key] = at_base_rate / sum(own[each][1] for each in common)
    return speedups if len(speedups) > len({device for device, *_ in speedups}) else {}


def op_view(ledger: Table) -> Table:
    return _grouped(ledger, "op", extra=_with_helpers)


def shape_view(ledger: Table) -> Table:
    view = _grouped(_by_call(ledger), "shape", "op", "dtype", "unit", "precision", "gemm", extra=_with_helpers)
    sizes = {
        name: view.gemm.map(lambda gemm, name=name: gemm and getattr(gemm, name)) for name in ("batch", "m", "n", "k")
    }
    return view.select(*(name for name in view.columns if name != "gemm")).assign(**sizes)


def kernel_view(ledger: Table) -> Table:
    return _grouped(ledger, "kernel", "unit", "precision")


def _by_phase(ledger: Table, key: str) -> Table:
    groups = Groups.of(ledger.columns[key].distinct())

    def extra(_: Table) -> dict[str, Column]:
        inside = {phase: ledger.phase.isin(phase) for phase in PHASES}
        return {
            **{f"{phase}_us": groups.sum(ledger.duration_ns * rows) / 1000 for phase, rows in inside.items()},
            **{f"{phase}_flops": groups.sum(np.where(rows, ledger.flops, 0)) for phase, rows in inside.items()},
        }

    return _grouped(ledger, key, extra=extra)


def _innermost(labels: Coded[tuple[str, ...]]) -> Coded[str | None]:
    return labels.map(lambda path: path[-1] if path else None)


def label_view(ledger: Table) -> Table:
    return _by_phase(ledger.assign(label=_innermost(ledger.labels)), "label")


def module_view(ledger: Table) -> Table:
    """Each launch counts for its innermost module alone, so the rows add up to the total."""
    return _by_phase(ledger, "module")


def phase_view(ledger: Table) -> Table:
    return _grouped(ledger, "phase")


def category_view(ledger: Table, idle_ns: float | None) -> Table:
    """`busy_us` has overlap taken out, and adds up with idle time to the whole."""
    records = to_records(_grouped(ledger, "category", extra=lambda table: {"busy_us": table.busy_ns / 1000}))
    if idle_ns is not None:
        records.append(
            {"category": "idle", "flops": 0, "flops_basis": "exact", "duration_us": 0.0, "busy_us": idle_ns / 1000}
        )
    whole = sum(each["busy_us"] for each in records)
    records = [each | {"time_pct": 100 * each["busy_us"] / whole if whole else None} for each in records]
    return from_records(records, ("category", "flops", "duration_us"))


def gap_view(ledger: Table) -> Table:
    """For each shape with a peak: the parts of its time."""
    table = summed(_by_call(ledger[ledger.call_ns > 0]), "shape", "op", "unit", "precision")
    table = table[(table.rated_ns == table.math_ns) & (table.rated_ns > 0)]
    parts = kernel_parts(table) | {"helpers": table.call_ns - table.math_ns}
    names = ("at_peak", "clock", "memory", "padding", "wave", "remainder", "helpers")
    view = table.select("shape", "op", "unit", "precision", "flops").assign(
        duration_us=table.call_ns / 1000,
        peak_pct=peak_pct(table),
        **{f"{name}_us": time / 1000 for name, time in zip(names, parts.values(), strict=True)},
    )
    return view[np.argsort(table.ideal_ns - table.call_ns, kind="stable")]


def counters_view(ledger: Table) -> Table:
    """Hardware counts beside the modelled or declared FLOPs of the same launches."""
    ledger = ledger[~ledger.counted.isin(None)]
    keys = ("kernel", "op", "unit", "precision", "basis")
    groups = Groups.of(*(ledger.columns[key].distinct() for key in keys))

    def extra(table: Table) -> dict[str, Column]:
        modelled = ~table.basis.isin("counted", "unknown") & (table.flops != 0)
        return {
            "counted_flops": table.counted_flops,
            "model_flops": _or_none(table.flops, modelled),
            "counted_over_model": np.where(modelled, ratio(table.counted_flops, table.flops), np.nan),
            **{
                f"{unit}_{precision}_flops": groups.sum(
                    ledger.counted.map(lambda each, i=i: each.flops[i]).array() * ledger.launches
                )
                for i, (unit, precision) in enumerate(COUNTED_PAIRS)
            },
        }

    view = _grouped(ledger, *keys, extra=extra)
    return view.select(*(name for name in view.columns if name != "basis"))


def rank_view(summary: Summary) -> Table:
    """`compute_us` leaves out collectives, in which the faster ranks wait for the slowest."""
    ranks = summary.ranks
    groups = Groups.of(ranks.rank.distinct())
    communicating = ranks.category.isin("collectives")

    def extra(_: Table) -> dict[str, Column]:
        return {
            "compute_us": groups.sum(ranks.busy_ns * ~(communicating | ranks.kind.isin("memcpy"))) / 1000,
            "communication_us": groups.sum(ranks.duration_ns * communicating) / 1000,
            "exposed_communication_us": groups.sum(ranks.busy_ns * communicating) / 1000,
        }

    processes = {process.metadata.rank or 0: process for process in summary.processes}
    records = [
        row
        | {
            "host": (process := processes[row["rank"]]).metadata.host,
            "device": ", ".join(dict.fromkeys(device.name for device in process.devices)),
            "steps": len(process.steps),
            "wall_us": process.wall_ns and process.wall_ns / 1000,
            "peak_allocated_bytes": process.peak_allocated_bytes,
            "peak_reserved_bytes": process.peak_reserved_bytes,
        }
        for row in to_records(_grouped(ranks, "rank", extra=extra))
    ]
    return from_records(sorted(records, key=itemgetter("rank")), ("rank", "flops", "duration_us"))


def step_view(steps: list[dict[str, Any]], ledger: Table) -> Table:
    """What no step owns gets a last row, so that the view adds up like the others."""
    rest = {name: ledger.columns[name].sum() - sum(step[name] or 0 for step in steps) for name in ("launches", "flops")}
    if rest["launches"]:
        duration_us = (int(ledger.duration_ns.sum()) - sum(round(step["duration_us"] * 1000) for step in steps)) / 1000
        unknown = ledger.unknown_ns.sum() > sum(round(step["uncounted_us"] * 1000) for step in steps)
        flops = None if unknown and not rest["flops"] else rest["flops"]
        steps = [*steps, {"step": None, "launches": int(rest["launches"]), "flops": flops, "duration_us": duration_us}]
    names = ("step", "launches", "flops", "duration_us", "step_us", "mfu_pct", "hfu_pct")
    return from_records([dict.fromkeys(names) | step for step in steps], names)


def launch_view(launches: Table) -> Table:
    def present(values: Array) -> Array:
        return _or_none(values, values != NONE)

    return Table(
        launch=np.arange(len(launches)),
        **launches.select("kind", "rank").columns,
        device=present(launches.device_index),
        stream=present(launches.stream),
        correlation=present(launches.correlation),
        start_us=(launches.start_ns - launches.start_ns[:1]) / 1000,
        **launches.select("kernel", "op", "shape", "dtype", "category", "unit", "precision").columns,
        **_measures(launches),
        **launches.select("reason", "step", "phase", "module").columns,
        label=_innermost(launches.labels),
    )


LEDGER_VIEWS: dict[str, Callable[[Table], Table]] = {
    "precision": precision_view,
    "op": op_view,
    "shape": shape_view,
    "kernel": kernel_view,
    "label": label_view,
    "module": module_view,
    "phase": phase_view,
    "gap": gap_view,
    "counters": counters_view,
}
