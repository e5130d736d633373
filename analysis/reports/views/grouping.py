"""The columns that every grouping of the ledger has."""

from collections.abc import Callable

import numpy as np

from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.metrics.ledger import (
    bandwidth_pct,
    has_known_flops,
    known_flops,
    peak_pct,
    ratio,
    summed,
    tflops,
)
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.views.sheet import Columns, Sheet
from torchflops.columns import Array, Coded, Column


def or_none(values: Array, known: Array) -> Array:
    return np.where(known, values.astype(object), np.array(None))


def measures(table: Ledger) -> Columns:
    known = has_known_flops(table)
    sized = (table.bytes_ns > 0) & (2 * table.bytes_ns >= table.duration_ns)  # a few helpers do not speak for a row
    return {
        f.FLOPS: known_flops(table),
        f.FLOPS_BASIS: table.basis,
        f.DURATION: table.duration_ns / 1000,
        f.TFLOPS: tflops(table),
        f.PEAK_PCT: peak_pct(table),
        f.EPILOGUE_FLOPS: or_none(table.epilogue_flops, known),
        f.RECOMPUTED_FLOPS: or_none(table.recomputed_flops, known),
        f.EXECUTED_FLOPS: or_none(table.executed_flops, (table.unestimated == 0) & (table.executed_flops != 0)),
        f.PROFILER_FLOPS: or_none(table.profiler_flops, np.full(len(table), table.profiler_flops.any())),
        f.BYTES: or_none(np.rint(table.bytes.clip(0, 2**62)).astype(np.int64), sized),
        f.GBS: ratio(table.bytes, table.bytes_ns * sized),
        f.BANDWIDTH_PCT: bandwidth_pct(table),
    }


def grouped(
    ledger: Ledger, *keys: f.Field, also_by: tuple[str, ...] = (), extra: Callable[[Ledger], Columns] = lambda _: {}
) -> Sheet:
    """A row for each combination of the keys, the longest first. `also_by` splits rows without being shown.

    `extra` gets those rows, with the keys and the amounts, and gives more columns.
    """
    table = summed(ledger, *map(column_of, keys), *also_by)
    columns: Columns = {
        **{key: _shown(table, key) for key in keys},
        f.LAUNCHES: table.launches,
        **measures(table),
        f.FLOPS_PCT: ratio(table.flops, float(table.flops.sum()) * has_known_flops(table), 100),
        f.TIME_PCT: ratio(table.duration_ns, np.full(len(table), table.duration_ns.sum()), 100),
        f.UNCOUNTED: table.unknown_ns / 1000,
        **extra(table),
    }
    return Sheet(columns)[np.argsort(-table.duration_ns, kind="stable")]


def _shown(table: Ledger, key: f.Field) -> Column:
    return table.device.map(lambda device: device.name) if key == f.DEVICE else table.columns[column_of(key)]


def column_of(key: f.Field) -> str:
    return "module_class" if key == f.CLASS else key.name


def by_call(ledger: Ledger) -> Ledger:
    """With each helper kernel under the unit and precision that its call ran in."""
    return ledger.assign(unit=ledger.call_unit, precision=ledger.call_precision)


def innermost(labels: Coded[tuple[str, ...]]) -> Coded[str | None]:
    return labels.map(lambda path: path[-1] if path else None)
