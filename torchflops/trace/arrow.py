"""Arrow's columns as ours, by their buffers, because `to_numpy` imports pandas."""

import shutil
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from torchflops.columns import Array, Coded

if TYPE_CHECKING:
    from _typeshed import SupportsRead


def in_arrows_memory(file: "SupportsRead[bytes]") -> Any:
    """Arrow's threads free what they read a moment later. If that is Python's and Python is exiting, it aborts."""
    copy = pa.BufferOutputStream()
    shutil.copyfileobj(file, copy)
    return pa.BufferReader(copy.getvalue())


def filled(chunk: Any, dtype: Any, absent: float) -> Array:
    validity, data = chunk.buffers()[:2]
    rows = slice(chunk.offset, chunk.offset + len(chunk))
    values: Array = np.frombuffer(data, dtype, rows.stop)[rows]
    if not chunk.null_count:
        return values
    return np.where(np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")[rows], values, dtype(absent))


def coded(column: Any) -> Coded[Any]:
    if column.null_count == len(column):
        return Coded.full(len(column), None)
    if not pa.types.is_dictionary(column.type):
        raise ValueError(f"a column of text holds {column.type}")
    return Coded.concat(
        [
            Coded(filled(chunk.indices, np.int32, len(chunk.dictionary)), [*chunk.dictionary.to_pylist(), None])
            for chunk in column.chunks
            if len(chunk)
        ]
    )
