"""An export's tables as columns."""

import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from torchflops.columns import Array, Coded, Groups, Table
from torchflops.errors import TorchflopsError
from torchflops.nsight import find_tool
from torchflops.readers.opened import Opened


class Database:
    """Each question has a connection of its own, so threads may ask at once."""

    def __init__(self, path: Path) -> None:
        self._address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        self.tables = {name for (name,) in self.rows("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def rows(self, query: str) -> list[Any]:
        try:
            with closing(sqlite3.connect(self._address, uri=True)) as connection:
                connection.text_factory = lambda text: text.decode(errors="replace")
                return connection.execute(query).fetchall()
        except sqlite3.Error as error:
            raise TorchflopsError(f"this SQLite file is cut off, damaged or not an export of nsys: {error}") from error

    def rows_of(self, table: str, columns: str, where: str = "1") -> list[Any]:
        """An export has only the tables that it has rows for."""
        return self.rows(f"SELECT {columns} FROM {table} WHERE {where}") if table in self.tables else []

    def optional(self, table: str, *names: str) -> list[str]:
        """Each column's name, or NULL if this version of nsys has none."""
        present = {row[1] for row in self.rows(f"PRAGMA table_info({table})")}
        return [name if name in present else "NULL" for name in names]

    def numbers(self, table: str, **columns: str) -> Table:
        """As one text for each column, which is several times quicker than a tuple for each row. Null is -1."""
        texts = self.rows_of(table, ",".join(f"group_concat(ifnull({each}, -1))" for each in columns.values()))
        try:
            arrays = [
                np.fromstring(text or "", np.int64, sep=",") for text in (texts[0] if texts else [""] * len(columns))
            ]
        except ValueError:
            raise TorchflopsError(f"the table {table} holds something else where numbers belong") from None
        return Table(**dict(zip(columns, arrays, strict=True)))

    def strings(self, ids: Array) -> Coded[str]:
        """Only these are read: the others include the machine's environment and its processes."""
        groups = Groups.of(ids)
        wanted = ids[groups.first].tolist()
        found = dict(self.rows(f"SELECT id, value FROM StringIds WHERE id IN ({','.join(map(str, wanted))})"))
        return Coded(groups.ids, [str(found.get(each) or "unnamed") for each in wanted])


@contextmanager
def database_of(opened: Opened) -> Iterator[Database]:
    """SQLite and nsys need a plain local file."""
    is_report = not opened.start.startswith(b"SQLite")
    with tempfile.TemporaryDirectory(prefix="torchflops-") as folder:
        path = Path(folder, "copy.nsys-rep" if is_report else "copy.sqlite")
        if opened.path and not is_report:
            path = opened.path
        else:
            with path.open("wb") as copy:
                shutil.copyfileobj(opened, copy)
        yield Database(exported(path) if is_report else path)


def exported(report: Path) -> Path:
    nsys, export = find_tool("nsys", "reading a .nsys-rep"), report.with_suffix(".sqlite")
    command = [nsys, "export", "--type", "sqlite", "--quiet", "true", "--output", str(export), str(report)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode or not export.exists():
        raise TorchflopsError(
            f"nsys could not export it: {' '.join((done.stderr or done.stdout).split())[-300:]} Run `nsys export "
            "--type sqlite` with the version that made it."
        )
    return export
