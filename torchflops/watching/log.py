"""The CSV of samples. It grows by whole rows, so it can be followed, and outlasts a killed job."""

from pathlib import Path

from torchflops.analysis.render.export import csv_chunks
from torchflops.columns import Table
from torchflops.errors import TorchflopsError
from torchflops.files import explained
from torchflops.watching.summary import SAMPLE_COLUMNS, Row

_HEADER = (",".join(SAMPLE_COLUMNS) + "\n").encode()


class Log:
    def __init__(self, path: Path) -> None:
        self._path = path
        with explained(path), path.open("a+b") as file:
            file.seek(0)
            if not (start := file.read(len(_HEADER))):
                file.write(_HEADER)
            elif start != _HEADER:
                raise TorchflopsError(f"cannot append to {path}: it holds something else than the samples of `watch`")

    def append(self, rows: list[Row]) -> None:
        _, *lines = csv_chunks(Table.from_records(rows))
        with self._path.open("ab") as file:
            file.write("".join(lines).encode())
