"""The pieces of a report, which the terminal, the page and a notebook each show in their way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.formatting import rate_unit, significant
from torchflops.analysis.reports.views import precision
from torchflops.analysis.reports.views.sheet import Row, Sheet

_BOUNDS: dict[str | None, str] = {
    "unknown": ">= ",
    "upper_bound": "<= ",
    "at least": ">= ",
    "at most": "<= ",
    "roughly": "~ ",
}


@dataclass(frozen=True)
class Line:
    text: str
    lead: str = ""
    style: Literal["plain", "heading", "warning"] = "plain"


@dataclass(frozen=True)
class Grid:
    rows: list[Row]
    columns: list[Field]

    def cell(self, row: Row, column: Field) -> str:
        """A count that is only a bound says so."""
        value, sign = row.get(column.name), ""
        if value and column.name in ("flops", "model_flops"):
            sign = _BOUNDS.get(row.get("flops_basis"), "")
        elif column.name in ("mfu_pct", "hfu_pct"):
            sign = _BOUNDS.get(row.get("mfu_bound"), "")
            if value and value < 0.1:
                return f"{sign}{significant(value)}%"
        return sign + column.text(value)

    def is_text(self, column: Field) -> bool:
        return column.quantity.type is str and any(row.get(column.name) is not None for row in self.rows)


Block = Line | Grid


def grid(rows: list[Row], columns: Sequence[Field]) -> Grid:
    """Without the columns that are empty."""
    if any(row.get(f.UNCOUNTED.name) for row in rows):
        columns = [*(each.headed("of counted FLOPs") if each == f.FLOPS_PCT else each for each in columns), f.UNCOUNTED]
    filled = [each for each in columns[1:] if any(row.get(each.name) is not None for row in rows)]
    return Grid(rows, _in_readable_units(rows, [columns[0], *filled]))


def _in_readable_units(rows: list[Row], columns: list[Field]) -> list[Field]:
    """All rates of a table share one unit, which the headings name."""
    named = [each for each in columns if each.quantity == f.RATE and "TFLOP/s" in each.heading]
    unit, factor = rate_unit(max((row.get(each.name) or 0 for each in named for row in rows), default=0))
    quantity = f.Quantity(float, unit, lambda value: significant(value * factor))
    return [
        replace(each, quantity=quantity, heading=each.heading.replace("TFLOP/s", unit))
        if each.quantity == f.RATE
        else each
        for each in columns
    ]


def first_rows(sheet: Sheet, columns: Sequence[Field], most: int) -> list[Block]:
    """All, if `most` is 0."""
    blocks: list[Block] = [grid(sheet[: most or None].rows(), columns)] if len(sheet) else []
    if 0 < most < len(sheet):
        blocks.append(Line(f"{len(sheet) - most:,} more rows with --top 0 or --format csv"))
    return blocks


def precision_grid(rows: list[Row], on_cpu: bool, by_device: bool = False, measured: bool = False) -> Grid:
    peak = f.PEAK_TFLOPS.headed("measured peak") if measured else f.PEAK_TFLOPS
    speedup = precision.SPEEDUP.headed("vs fp32" if on_cpu else "vs CUDA-core fp32")
    columns = [f.UNIT, f.PRECISION, f.TFLOPS, peak, f.PEAK_PCT, speedup, f.FLOPS_PCT]
    return grid(rows, [f.DEVICE] * by_device + columns)
