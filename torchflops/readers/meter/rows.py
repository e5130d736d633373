"""Reads a meter's file, without the lines that a kill cut short."""

import io
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from torchflops.columns import NONE, Array, Coded, Column, Floats, Table
from torchflops.errors import TorchflopsError
from torchflops.readers.meter_header import header_of
from torchflops.readers.opened import Opened, Progress
from torchflops.readers.opening import opening
from torchflops.trace.arrow import coded, filled, in_arrows_memory

_BLOCK_BYTES = 2**21
_BLOCKS_AT_A_TIME = 32
_TEXT = pa.dictionary(pa.int32(), pa.binary())
_COUNT = pa.decimal128(38, 0)  # exact, and it also takes 3.0 and 1.2E+15
_NEEDED = ("step", "step_us", "rank", "world_size", "time")
_TEN_DIGITS = 1e9  # Unix seconds have had as many since 2001


class MeterRows(Table):
    """The file's columns, but for the rates, which follow from these. An absent number is NaN."""

    step: Floats
    stage: Coded[str | None]
    model_flops: Array
    """Integers, and NONE where unknown. They are Python's if any needs more than 64 bits."""
    flops_basis: Coded[str | None]
    step_us: Floats
    tokens: Floats
    mfu_peak_tflops: Floats
    mfu_withheld: Coded[str | None]
    own_us: Floats
    rank: Floats
    world_size: Floats
    time: Floats


_TYPES = dict.fromkeys(MeterRows.declared(), pa.float64()) | {
    **dict.fromkeys(("stage", "flops_basis", "mfu_withheld"), _TEXT),
    "model_flops": _COUNT,
}


def read_rows(path: str, progress: Progress | None = None) -> tuple[MeterRows | None, int]:
    """The whole rows, if there are any, and the number of the others."""
    parsed: list[tuple[MeterRows | None, int]] = []
    with opening(path, progress=progress) as opened, ThreadPoolExecutor(opened.workers) as pool:
        parser = _Parser(opened.start)
        blocks = _blocks(opened, parser.header.line)
        while some := list(pool.map(parser.parse, islice(blocks, _BLOCKS_AT_A_TIME))):
            parsed += some
    cut = sum(count for _, count in parsed)
    if not (tables := [rows for rows, _ in parsed if rows is not None]):
        return None, cut
    rows = MeterRows.concat(tables)
    known = np.array([np.isfinite(rows.columns[name]) for name in _NEEDED])
    whole: Array = np.logical_and.reduce(known)
    if (rows.time >= _TEN_DIGITS).any():  # a line that was cut in its last column still has all its commas
        whole &= rows.time >= _TEN_DIGITS
    cut += int(np.count_nonzero(known.any(axis=0) & ~whole))
    return rows if whole.all() else rows[whole] if whole.any() else None, cut


def _blocks(opened: Opened, lines_to_skip: int) -> Iterator[bytes]:
    """Each ends with a line's end."""
    rest = b""
    while block := opened.read(_BLOCK_BYTES):
        if lines_to_skip:
            block, lines_to_skip = b"".join(block.splitlines(keepends=True)[lines_to_skip:]), 0
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1
        if end:
            yield rest + memoryview(block)[:end]
        rest = block[end:] if end else rest + block
    if rest:
        yield rest + b"\n"


class _Parser:
    def __init__(self, start: bytes) -> None:
        if not (header := header_of(start)):
            raise TorchflopsError("the header is gone")
        if missing := [name for name in (*_NEEDED, "stage", "model_flops") if name not in header.names]:
            raise TorchflopsError(f"a meter's file needs the column {missing[0]}")
        self.header = header
        decimal_comma = header.delimiter != "," and re.search(rb"[;\t]\d+,\d+[;\t\r\n]", start)
        self._options = {
            "read_options": pyarrow.csv.ReadOptions(
                column_names=header.names, use_threads=False, block_size=4 * _BLOCK_BYTES
            ),
            "parse_options": pyarrow.csv.ParseOptions(delimiter=header.delimiter),
            "convert_options": pyarrow.csv.ConvertOptions(
                column_types=_TYPES,
                include_columns=list(_TYPES),
                include_missing_columns=True,
                null_values=[*pyarrow.csv.ConvertOptions().null_values, *_TYPES],  # `cat` repeats the header
                strings_can_be_null=True,
                decimal_point="," if decimal_comma else ".",
            ),
        }
        cell = rf'(?:(?:"[^"\r\n]*+")++|[^"\r\n\0{header.delimiter}]*+)'
        line = rf"^(?:{cell}{header.delimiter}){{{len(header.names) - 1}}}{cell}\r*\n"
        self._whole_line = re.compile(line.encode(), re.MULTILINE)

    def parse(self, block: bytes) -> tuple[MeterRows | None, int]:
        """With the number of lines that were cut. One that ends inside quotes would swallow those after it."""
        try:
            if len(rows := self._rows(block)) == np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")):
                return rows, 0
        except pa.ArrowInvalid:
            pass
        lines = list(filter(bytes.strip, block.splitlines()))
        whole = self._whole_line.findall(b"\n".join([*lines, b""]))
        try:
            return self._rows(b"".join(whole)) if whole else None, len(lines) - len(whole)
        except pa.ArrowInvalid as error:
            named = re.sub(
                r"In CSV column #(\d+): (Row #\d+: )?",
                lambda found: f"in the column {self.header.names[int(found[1])]}: ",
                str(error),
            )
            raise TorchflopsError(named) from error

    def _rows(self, block: bytes) -> MeterRows:
        table = pyarrow.csv.read_csv(in_arrows_memory(io.BytesIO(block)), **self._options)
        return MeterRows(**{name: _column(table[name]) for name in _TYPES})


def _column(column: Any) -> Column:
    if column.type == _TEXT:
        return coded(column).map(lambda text: (text and text.decode(errors="replace").strip()) or None)
    return np.concatenate(
        [_counts(each) if column.type == _COUNT else filled(each, np.float64, np.nan) for each in column.chunks]
    )


def _counts(chunk: Any) -> Array:
    try:
        return filled(chunk.cast(pa.int64()), np.int64, NONE)
    except pa.ArrowInvalid:
        return np.array([NONE if each is None else int(each) for each in chunk.to_pylist()], object)
