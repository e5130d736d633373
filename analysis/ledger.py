"""The launch table summed over rows that differ only in when they ran. Ledgers of several processes merge."""

import numpy as np

from torchflops.analysis.formulas.work import BASES
from torchflops.analysis.gap import GAP_COLUMNS
from torchflops.columns import Array, Coded, Groups, Table

DESCRIPTIONS = (
    "kind",
    "kernel",
    "op",
    "device",
    "shape",
    "dtype",
    "gemm",
    "layout",
    "category",
    "unit",
    "precision",
    "call_unit",
    "call_precision",
    "peak",
    "basis",
    "reason",
    "labels",
    "module",
    "phase",
    "math_attention",
    "counted",
)
AMOUNTS = (
    "launches",
    "calls",
    "flops",
    "epilogue_flops",
    "recomputed_flops",
    "executed_flops",
    "counted_flops",
    "profiler_flops",
    "unestimated",  # launches with FLOPs but no executed_flops
    "bytes",
    "duration_ns",
    "busy_ns",  # with overlap taken out
    "math_ns",  # of the kernels that carry FLOPs
    "call_ns",  # of those and their helpers
    "rated_ns",  # of those that carry FLOPs and have a peak
    "ideal_ns",  # what these would take at their peak
    "unknown_ns",
    "bytes_ns",  # of the launches whose bytes are known
    "launch_gap_ns",  # idle time before the launches, in short gaps
    "stall_ns",  # and in long ones
    "stalls",
    "replayed",  # launches from a CUDA graph
    *GAP_COLUMNS,
)


def summed(table: Table, *keys: str) -> Table:
    """One row for each combination of `keys`, with the weakest basis of its rows."""
    columns = [table.columns[key].distinct() for key in keys]
    groups = Groups.of(*columns or [np.zeros(len(table), np.int8)])
    weakest = groups.max(table.basis.map(BASES.index).array(np.int8))
    return Table(
        **{name: groups.sum(table.columns[name]) for name in AMOUNTS},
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


def known_flops(table: Table) -> Array:
    """A sum of nothing but unknown counts is unknown, not 0."""
    return np.where(table.basis.isin("unknown") & (table.flops == 0), np.array(None), table.flops)


def tflops(table: Table) -> Array:
    return ratio(table.flops, table.math_ns, 1e-3)


def peak_pct(table: Table) -> Array:
    """Time at peak over time taken, which also holds for a mix of precisions and devices."""
    return ratio(table.ideal_ns, np.where(table.rated_ns == table.math_ns, table.rated_ns, 0), 100)
