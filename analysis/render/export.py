"""A view as CSV, JSON or a DataFrame, with unrounded numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from torchflops.analysis.reports.fields import Quantity
from torchflops.analysis.reports.views.sheet import Sheet
from torchflops.columns import Coded, Column, Table, values_of

if TYPE_CHECKING:
    import pandas as pd

_ROWS_AT_A_TIME = 8192
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def _pieces(table: Table) -> Iterator[Table]:
    return (table[first : first + _ROWS_AT_A_TIME] for first in range(0, len(table), _ROWS_AT_A_TIME))


def csv_chunks(table: Table) -> Iterator[str]:
    yield ",".join(table.columns) + "\n"
    for piece in _pieces(table):
        yield "\n".join(map(",".join, zip(*map(_cells, piece.columns.values()), strict=True))) + "\n"


def _cells(column: Column) -> list[str]:
    if isinstance(column, Coded):
        return column.map(_cell).tolist()
    encoded = msgspec.json.encode(values_of(column), enc_hook=_plain).decode()
    if '"' in encoded:
        return list(map(_cell, column.tolist()))
    return encoded[1:-1].replace("null", "").split(",")  # far quicker than formatting each number


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = "'" + value if value.lstrip(" ").startswith(_STARTS_A_FORMULA) else value  # a spreadsheet would run it
    return '"' + text.replace('"', '""') + '"' if any(mark in text for mark in ',;"\n\r\t') else text


def json_chunks(table: Table) -> Iterator[str]:
    """A list of records."""
    yield "["
    for index, piece in enumerate(_pieces(table)):
        yield "," * bool(index) + msgspec.json.encode(piece.records(), enc_hook=_plain)[1:-1].decode()
    yield "]\n"


def json_text(data: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(data, enc_hook=_plain)).decode() + "\n"


def _plain(value: np.generic) -> Any:
    return value.item()


def to_frame(sheet: Sheet) -> pd.DataFrame:
    """Counts are nullable integers, or Python integers where their sum would not fit 64 bits."""
    import pandas as pd

    def series(quantity: Quantity, column: Column) -> Any:
        if quantity.type is float:
            return np.array(column.tolist() if isinstance(column, Coded) else column, float)
        if quantity.type is int and quantity.nullable:
            values = np.array(column.array() if isinstance(column, Coded) else column)
            missing = pd.isna(values)
            values[missing] = 0
            if values.astype(float).sum() >= 2.0**63:
                return pd.array(values_of(column), dtype=object)
            return pd.arrays.IntegerArray(values.astype(np.int64), missing)
        if isinstance(column, Coded):
            return pd.Series(list(column.values)).take(column.codes).reset_index(drop=True)
        return pd.Series(column).infer_objects()

    return pd.DataFrame({field.name: series(field.quantity, column) for field, column in sheet.columns.items()})
