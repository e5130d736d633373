"""Reads our own trace files."""

from torchflops.readers.opened import Opened
from torchflops.trace import Trace
from torchflops.trace.parquet import read_parquet


def read(opened: Opened) -> Trace:
    return read_parquet(opened)
