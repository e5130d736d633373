"""Appends each row to a CSV in one write, so that a kill loses none."""

import csv
import fcntl
import io
import os
from collections import deque
from collections.abc import Callable
from itertools import chain, count, takewhile
from pathlib import Path
from weakref import WeakValueDictionary

from torchflops.capture.background import Descriptor
from torchflops.capture.interruptions import raise_if_the_programs
from torchflops.errors import TorchflopsError
from torchflops.files import StrPath, explained
from torchflops.launcher import Place, path_with_label, rank_path
from torchflops.meter_file import COLUMNS
from torchflops.metering.figures import Row, withdrawn

_HEADER = ",".join(COLUMNS).encode()
_WITHDRAWABLE_ROWS = 2048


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
        self._written: deque[tuple[Row, int]] = deque(maxlen=_WITHDRAWABLE_ROWS)
        """The rows at the file's end, with their lengths."""
        self._has_warned = self._was_cut = False

    def write(self, row: Row) -> None:
        try:
            if not (self._file and (number := self._file.number) and self._place == (row["rank"], row["world_size"])):
                number = self._open(Place(None, row["rank"], row["world_size"]))
            csv.writer(text := io.StringIO(), lineterminator="\n").writerow([row[name] for name in COLUMNS])
            line = b"\n" * self._was_cut + text.getvalue().encode()
            self._was_cut = os.write(number, line) < len(line)
            self._written.append((row, len(line)))
            if self._was_cut:
                self._written.clear()
        except (OSError, TorchflopsError) as error:
            raise_if_the_programs(error)
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"Steps are missing from {self._output}: {error}")

    def withdraw(self, first_step: int) -> None:
        """Writes the rows from this step on again, without their counts."""
        stale = list(takewhile(lambda each: each[0]["step"] >= first_step, reversed(self._written)))
        if stale and self._file and (number := self._file.number):
            os.ftruncate(number, max(os.fstat(number).st_size - sum(length for _, length in stale), 0))
            self._written.clear()
            for row, _ in reversed(stale):
                self.write(withdrawn(row))

    def close(self) -> None:
        self._written.clear()
        if self._file:
            self._file.close()

    def _open(self, place: Place) -> int:
        self.close()
        own = rank_path(self._output, place, ".csv")
        if not self._place and (earlier := _writers.get(own)):  # as when a notebook's cell is run again
            earlier.close()
        labels = (f"process{os.getpid()}" + f".{n}" * bool(n) for n in count())
        paths = chain([own], (path_with_label(self._output, each, ".csv") for each in labels))
        path, self._file = next((each, file) for each in paths if (file := _opened(each)))
        self._place, self._was_cut, _writers[path] = (place.rank, place.world_size), False, self
        return self._file.number or -1


_writers: WeakValueDictionary[Path, Appender] = WeakValueDictionary()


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
