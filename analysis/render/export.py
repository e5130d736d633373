"""A view as CSV, JSON or a DataFrame, with unrounded numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from torchflops.analysis.views import to_records, values_of
from torchflops.columns import Coded, Column, Table

if TYPE_CHECKING:
    import pandas as pd

_ROWS_AT_A_TIME = 8192
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_INTEGERS = ("step", "rank", "batch", "m", "n", "k", "threads", "correlation", "stream", "bytes", "repeats")
_RATES_AND_TIMES = ("tflops", "_pct", "_us", "gbs", "speedup", "rel_error", "_mhz", "_w", "_over_model")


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
        yield "," * bool(index) + msgspec.json.encode(to_records(piece), enc_hook=_plain)[1:-1].decode()
    yield "]\n"


def json_text(data: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(data, enc_hook=_plain)).decode() + "\n"


def _plain(value: np.generic) -> Any:
    return value.item()


def to_frame(table: Table) -> pd.DataFrame:
    """Counts are nullable integers, or Python integers where their sum would not fit 64 bits."""
    import pandas as pd

    def series(name: str, column: Column) -> Any:
        if name.endswith(_RATES_AND_TIMES):
            return np.array(column.tolist() if isinstance(column, Coded) else column, float)
        if name.endswith(("flops", "_bytes")) or name in _INTEGERS or (name == "device" and "stream" in table.columns):
            values = np.array(column.array() if isinstance(column, Coded) else column)
            missing = pd.isna(values)
            values[missing] = 0
            if values.astype(float).sum() >= 2.0**63:
                return pd.array(values_of(column), dtype=object)
            return pd.arrays.IntegerArray(values.astype(np.int64), missing)
        if isinstance(column, Coded):
            return pd.Series(list(column.values)).take(column.codes).reset_index(drop=True)
        return pd.Series(column).infer_objects()

    return pd.DataFrame({name: series(name, column) for name, column in table.columns.items()})
