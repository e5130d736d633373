"""A file as a reader gets it."""

import codecs
import gzip
import io
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from torchflops.errors import TorchflopsError

Progress = Callable[[int, int], None]
"""Called with the amount done and the total."""

MAX_COMPRESSION = 250
_SNIFFED_BYTES = 2**16


class Opened:
    def __init__(self, file: IO[bytes], workers: int, progress: Progress | None) -> None:
        self.file, self.workers = file, workers
        self._size, self._progress = file.seek(0, io.SEEK_END), progress
        file.seek(0)
        self.magic = file.read(4)
        file.seek(0)
        self._unpacked: Any = gzip.GzipFile(fileobj=file) if self.magic.startswith(b"\x1f\x8b") else file
        self.start: bytes = self._unpacked.read(_SNIFFED_BYTES).removeprefix(codecs.BOM_UTF8)
        """The first of what `read` gives."""
        self._unpacked.seek(0)
        self.path = Path(file.name) if isinstance(self._unpacked, io.BufferedReader) else None
        """Where it is a plain local file."""

    def read(self, size: int = 2**20) -> bytes:
        """Unpacks gzip, reports progress, and refuses a decompression bomb."""
        block = self._unpacked.read(size)
        if self._unpacked.tell() > max(2**26, MAX_COMPRESSION * self.file.tell()):
            raise TorchflopsError(f"not a trace: it unpacks to more than {MAX_COMPRESSION} times its size")
        if self._progress:
            self._progress(self.file.tell(), self._size)
        return block
