"""A file as a reader gets it."""

import codecs
import io
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from torchflops.errors import TorchflopsError

Progress = Callable[[int, int], None]
"""Called with the amount done and the total."""

MAX_COMPRESSION = 250
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".zstd")
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": lambda file: import_module("gzip").open(file),
    b"\xfd7zXZ": lambda file: import_module("lzma").open(file),
    b"BZh": lambda file: import_module("bz2").open(file),
    b"\x28\xb5\x2f\xfd": lambda file: import_module("pyarrow").CompressedInputStream(file, "zstd"),
}
_SNIFFED_BYTES = 2**16


class Opened:
    def __init__(self, file: IO[bytes], workers: int, progress: Progress | None) -> None:
        self.workers, self._file, self._progress = workers, file, progress
        self._size = file.seek(0, io.SEEK_END)
        file.seek(0)
        magic = file.read(8)
        file.seek(0)
        self._unpacked = next((unpack(file) for start, unpack in _UNPACKERS.items() if magic.startswith(start)), file)
        self.is_packed = self._unpacked is not file
        self._unread, self._given = self._unpack(_SNIFFED_BYTES), 0
        self.start = self._unread.removeprefix(codecs.BOM_UTF8)
        """The first of what `read` gives."""
        is_local = isinstance(self._unpacked, io.BufferedReader) and isinstance(file.name, str)
        self.path = Path(file.name) if is_local else None
        """Where it is a plain local file."""

    def read(self, size: int = 2**20) -> bytes:
        """Unpacks, reports progress, and refuses a decompression bomb."""
        block, self._unread = self._unread[:size], self._unread[size:]
        block += self._unpack(size - len(block))
        self._given += len(block)
        check_expansion(self._given, self._file.tell())
        if self._progress:
            self._progress(self._file.tell(), self._size)
        return block

    def _unpack(self, size: int) -> bytes:
        try:
            return self._unpacked.read(size)
        except Exception as error:  # each library has errors of its own
            if isinstance(error, OSError) and error.errno:
                raise
            if isinstance(error, EOFError) or "runcated" in str(error):
                raise TorchflopsError("the packed stream is cut off. Copy or export the trace again.") from error
            raise TorchflopsError(f"the packed stream is damaged ({error})") from error


def check_expansion(unpacked: int, packed: int) -> None:
    if unpacked > max(2**26, MAX_COMPRESSION * packed):
        raise TorchflopsError(f"not a trace: it unpacks to more than {MAX_COMPRESSION} times its size")
