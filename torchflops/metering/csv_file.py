"""Appends each row to a CSV in one write, so that a kill loses none."""

import csv
import fcntl
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchflops.capture.background import Descriptor
from torchflops.capture.interruptions import raise_if_the_programs
from torchflops.errors import TorchflopsError
from torchflops.files import StrPath, explained
from torchflops.launcher import Place, path_with_label, rank_path
from torchflops.meter_file import COLUMNS

_HEADER = ",".join(COLUMNS).encode()


def checked_name(output: StrPath) -> str:
    """As an absolute path, which survives a change of working folder. A folder's ends in a slash."""
    path = Path(output).expanduser().absolute()
    is_folder = os.fspath(output).endswith(os.sep) or path.is_dir()
    if not is_folder and path.suffix.lower() != ".csv":
        raise TorchflopsError(f"cannot write {output}: a meter writes CSV, so name it .csv, or end a folder with /")
    with explained(output):
        (folder := path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else folder, os.W_OK):
            raise TorchflopsError(f"cannot write {output}: permission denied")
        if path.is_file():
            with path.open("rb") as file:
                _check_header(file.readline(2 * len(_HEADER)), path)
    return os.path.join(path, "") if is_folder else str(path)


class Appender:
    """It opens its file with the first row, since only then is the rank known. If it cannot write, it warns once."""

    def __init__(self, output: str, warn: Callable[[str], None]) -> None:
        self._output, self._warn = output, warn
        self._file: Descriptor | None = None
        self._place: tuple[int, int] | None = None
        self._has_warned = self._was_cut = False
        self._text = io.StringIO()
        self._writer = csv.writer(self._text, lineterminator="\n")

    def write(self, row: dict[str, Any]) -> None:
        try:
            if not (self._file and self._file.number and self._place == (row["rank"], row["world_size"])):
                self._open(Place(None, row["rank"], row["world_size"]))
            self._text.seek(0)
            self._text.truncate()
            self._writer.writerow([row[name] for name in COLUMNS])
            line, self._was_cut = b"\n" * self._was_cut + self._text.getvalue().encode(), True
            self._was_cut = os.write((self._file and self._file.number) or -1, line) < len(line)
        except (OSError, TorchflopsError) as error:
            raise_if_the_programs(error)
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"Steps are missing from {self._output}: {error}")

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self, place: Place) -> None:
        self.close()
        self._file = _opened(rank_path(self._output, place, ".csv")) or _opened(
            path_with_label(self._output, f"process{os.getpid()}", ".csv")
        )
        self._place = place.rank, place.world_size


def _opened(path: Path) -> Descriptor | None:
    """None if another meter is writing it."""
    with path.open("a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        except OSError:  # a file system without locks
            pass
        if size := file.tell():
            _check_header(os.pread(file.fileno(), 2 * len(_HEADER), 0), path)
        file.write(b"\n" * (os.pread(file.fileno(), 1, size - 1) != b"\n") if size else _HEADER + b"\n")
        return Descriptor(os.dup(file.fileno()))


def _check_header(start: bytes, path: Path) -> None:
    if start and start.splitlines()[0].removeprefix(b"\xef\xbb\xbf") != _HEADER:
        raise TorchflopsError(f"cannot append to {path}: its first line is not a meter's; choose another name")
