"""The launch table summed over rows that differ only in when they ran. Ledgers of several processes merge."""

import numpy as np

from torchflops.analysis.formulas.work import BASES
from torchflops.analysis.join.tables import Amounts, Ledger
from torchflops.columns import Array, Coded, Groups, Mask


def summed(table: Ledger, *keys: str) -> Ledger:
    """One row for each combination of `keys`, with the weakest basis of its rows."""
    if absent := [key for key in keys if key not in table.columns]:
        held = ", ".join(name for name in table.columns if name not in Amounts.declared())
        raise TypeError(f"this ledger cannot be summed by {absent[0]}, only by {held}")
    columns = [table.columns[key].distinct() for key in keys]
    groups = Groups.of(*columns or [np.zeros(len(table), np.int8)])
    weakest = groups.max(table.basis.map(BASES.index).array(np.int8))
    return Ledger(
        **{name: groups.sum(table.columns[name]) for name in Amounts.declared()},
        **{"basis": Coded(weakest, BASES)}
        | {key: column[groups.first].used() for key, column in zip(keys, columns, strict=True)},
    )


def ratio(numerator: Array, denominator: Array, scale: float = 1.0) -> Array:
    """NaN where the denominator is 0."""
    quotient: Array = np.divide(
        numerator.astype(float) * scale,
        denominator.astype(float),
        np.full(len(numerator), np.nan),
        where=denominator != 0,
    )
    return quotient


def has_known_flops(table: Ledger) -> Mask:
    """A sum of nothing but unknown counts is unknown, not 0."""
    return ~(table.basis.isin("unknown") & (table.flops == 0))


def known_flops(table: Ledger) -> Array:
    return np.where(has_known_flops(table), table.flops, np.array(None))


def above_peak_by_a_bound(table: Ledger) -> Mask:
    """Such a rate says nothing, so it is not given."""
    return (table.bounded_ns > 0) & (table.ideal_ns > table.rated_ns)


def tflops(table: Ledger, over: Array | None = None) -> Array:
    return ratio(table.flops, (table.math_ns if over is None else over) * ~above_peak_by_a_bound(table), 1e-3)


def peak_pct(table: Ledger) -> Array:
    """Time at peak over time taken, which also holds for a mix of precisions and devices."""
    return ratio(
        table.ideal_ns, table.rated_ns * ((table.rated_ns == table.math_ns) & ~above_peak_by_a_bound(table)), 100
    )


def judged_rows(ledger: Ledger) -> Ledger:
    """The GPUs' rows, or the CPU's where no GPU did anything."""
    return ledger[ledger.on_gpu] if ledger.on_gpu.any() else ledger


def bandwidth_pct(table: Ledger) -> Array:
    """A few helpers do not speak for a row."""
    return ratio(table.streaming_ns, table.streamed_ns * (2 * table.streamed_ns >= table.duration_ns), 100)


def in_usual_steps(ledger: Ledger) -> Ledger:
    """Each row's amounts, cut to the share of its time that lies in such steps."""
    ledger = ledger[ledger.stepped_ns > 0]
    share = ledger.stepped_ns / ledger.duration_ns
    return ledger.assign(**{name: np.asarray(ledger.columns[name], float) * share for name in Amounts.declared()})
