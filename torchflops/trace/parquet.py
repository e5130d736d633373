"""The trace as a Parquet file.

Arrays cross between Arrow and NumPy as buffers, because `pyarrow.array` and `to_numpy` import pandas.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from torchflops.columns import NONE, Array, Coded, Column, narrowed
from torchflops.errors import TorchflopsError, plural
from torchflops.files import atomic
from torchflops.trace import Trace
from torchflops.trace.arrow import coded, filled, in_arrows_memory
from torchflops.trace.events import IDENTIFIERS, INTEGER_COLUMNS, MAX_EVENTS, TEXT_COLUMNS, Events
from torchflops.trace.metadata import FORMAT_VERSION, Metadata, stored_metadata

if TYPE_CHECKING:
    from _typeshed import SupportsRead

_KEY = "torchflops"
# pandas keeps this key as `DataFrame.attrs`, so a trace that it filters and saves again still has its metadata.
_PANDAS_KEY = "PANDAS_ATTRS"
_COUNTING_UP = ("start_ns", "correlation", "external_id", "sequence")
_NEVER_NULL = ("category", "name", "start_ns", "duration_ns")
_MAX_UNPACKED_BYTES = 2**34


def write_parquet(trace: Trace, path: Path, *, overwrite: bool) -> None:
    events = trace.events
    order = np.lexsort((events.start_ns, events.category.codes))
    metadata = msgspec.structs.replace(trace.metadata, events=len(events))
    table = pa.Table.from_arrays(
        [_to_arrow(name, column[order]) for name, column in events.columns.items()], names=list(events.columns)
    )
    plain = [*_COUNTING_UP, "duration_ns"]
    with (
        atomic(path, overwrite=overwrite) as temporary,
        temporary.open("wb") as file,
        pq.ParquetWriter(
            file,
            table.schema,
            compression="zstd",
            compression_level=6,
            use_dictionary=[name for name in events.columns if name not in plain],
            dictionary_pagesize_limit=2**26,
            column_encoding=dict.fromkeys(_COUNTING_UP, "DELTA_BINARY_PACKED") | {"duration_ns": "BYTE_STREAM_SPLIT"},
            write_statistics=False,
            write_page_checksum=True,
            store_schema=False,
        ) as writer,
    ):
        writer.write_table(table)
        writer.add_key_value_metadata(
            {_KEY: msgspec.json.encode(metadata), _PANDAS_KEY: msgspec.json.encode({_KEY: metadata})}
        )


def read_parquet(file: "SupportsRead[bytes]") -> Trace:
    content = in_arrows_memory(file)
    try:
        footer = pq.read_metadata(content)
        metadata = _metadata(footer.metadata or {})
        _check_layout(footer)
        reader = pq.ParquetFile(content, metadata=footer, read_dictionary=TEXT_COLUMNS, page_checksum_verification=True)
        events = Events(**{name: _column(name, reader.read([name])[name]) for name in Events.declared()})
    except (pa.ArrowException, OSError, ValueError) as error:
        raise TorchflopsError(f"the Parquet file is cut off or damaged ({error})") from error
    if metadata.events not in (None, len(events)):
        metadata.complete = False
        metadata.notes.append(
            f"The file was edited: it holds {plural(len(events), 'event')} of the {metadata.events:,} recorded."
        )
    return Trace(events, metadata)


def read_metadata(path: Path) -> Metadata:
    try:
        with path.open("rb") as file:
            return _metadata(pq.read_metadata(file).metadata or {})
    except (pa.ArrowException, OSError, ValueError) as error:
        raise TorchflopsError(f"cannot read {path}: {error}") from error


def _metadata(keys: dict[bytes, bytes]) -> Metadata:
    saved_by_pandas = msgspec.json.decode(keys.get(_PANDAS_KEY.encode(), b"{}"), type=dict)
    if not (fields := msgspec.json.decode(keys.get(_KEY.encode(), b"null")) or saved_by_pandas.get(_KEY)):
        raise TorchflopsError(
            "not a torchflops trace: the Parquet file lacks the 'torchflops' metadata that names the format and "
            "the device. If another tool saved it again, copy that metadata from the original."
        )
    version = msgspec.convert(fields, dict).get("format_version")
    if version != FORMAT_VERSION:
        raise TorchflopsError(
            f"the trace has format version {version}, which is newer than this release reads ({FORMAT_VERSION}); "
            "upgrade torchflops"
        )
    return stored_metadata(fields)


def _check_layout(footer: Any) -> None:
    if missing := [name for name in (*TEXT_COLUMNS, *INTEGER_COLUMNS) if name not in footer.schema.names]:
        raise TorchflopsError(f"the trace lacks the columns {', '.join(missing)}")
    unpacked = sum(footer.row_group(i).total_byte_size for i in range(footer.num_row_groups))
    if footer.num_rows > MAX_EVENTS or unpacked > _MAX_UNPACKED_BYTES:
        raise TorchflopsError(f"the trace is past the limit of {MAX_EVENTS:,} events or 16 GiB unpacked")


def _to_arrow(name: str, column: Column) -> Any:
    if not isinstance(column, Coded):
        return _with_nulls(column.astype(INTEGER_COLUMNS[name], copy=False), column != NONE)
    column = column.distinct()
    encoded = [(value or "").encode(errors="replace") for value in column.values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    values = pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))
    codes = _with_nulls(column.codes.astype(np.int32), ~column.isin(None))
    return pa.DictionaryArray.from_buffers(pa.dictionary(codes.type, pa.string()), len(codes), codes.buffers(), values)


def _with_nulls(values: Array, valid: Array) -> Any:
    buffers = [pa.py_buffer(np.packbits(valid, bitorder="little")), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _column(name: str, column: Any) -> Column:
    if column.null_count and name in _NEVER_NULL:
        raise TorchflopsError(f"the column {name} has nulls, as a join or an edit can leave; drop or fill them")
    if name in TEXT_COLUMNS:
        return coded(column)
    dtype = INTEGER_COLUMNS[name]
    if column.null_count == len(column):
        return np.broadcast_to(dtype(NONE), len(column))
    if column.type != (wanted := pa.from_numpy_dtype(dtype)):
        column = column.cast(wanted)  # pandas saves integers with gaps as floats
    numbers = np.concatenate([filled(chunk, dtype, NONE) for chunk in column.chunks if len(chunk)])
    return narrowed(numbers) if name in IDENTIFIERS else numbers
