"""The kinds of file that can be read. A reader is a module with `read(opened: Opened) -> Trace`, and a row here.

Where a file can hold several processes, the module has `read_all`, which gives a list.
"""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from torchflops.readers.meter_header import header_of
from torchflops.readers.opened import Opened
from torchflops.trace import Trace


class Format(NamedTuple):
    module: str
    """In this package. It is imported only for a file of its kind."""
    suffixes: tuple[str, ...]
    """Of the files that are taken from a folder, packed or not. A single file is told by its content alone."""
    recognises: Callable[[Opened], bool]

    def read(self, opened: Opened) -> list[Trace]:
        module = import_module(f"{__package__}.{self.module}")
        return module.read_all(opened) if hasattr(module, "read_all") else [module.read(opened)]


# The first that recognises a file reads it. A program's own output may precede ncu's table, so that can be any text.
FORMATS = (
    Format("parquet", (".parquet",), lambda file: file.start.startswith(b"PAR1")),
    Format(
        "nsys.reader",
        (".sqlite", ".nsys-rep"),
        lambda file: file.start.startswith((b"SQLite format", b"NVIDIA Tegra Profiler")),
    ),
    Format(
        "kineto.reader",
        (".json",),
        lambda file: file.start.lstrip()[:1] in b"{[" and b'\n"ID","Process ID"' not in file.start,
    ),
    Format("meter_header", (), lambda file: header_of(file.start) is not None),
    Format("ncu_csv", (), lambda _: True),
)
