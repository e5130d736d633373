"""Opens a trace of any kind, by its content."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable
from typing import IO, Any, cast

from torchflops.errors import TorchflopsError
from torchflops.files import StrPath
from torchflops.parallel import available_workers
from torchflops.trace import Trace

Progress = Callable[[int, int], None]
"""Called with the amount done and the total."""

MAX_COMPRESSION = 250
_SNIFFED_BYTES = 2**16
_MAX_DECODERS = 8  # one process cuts the batches, and feeds no more


def read_trace(path: StrPath, *, parallel: bool = True, progress: Progress | None = None) -> Trace:
    try:
        with _open(str(path)) as file:
            return _read(file, min(available_workers(), _MAX_DECODERS) if parallel else 1, progress)
    except TorchflopsError as error:
        raise type(error)(f"{path}: {error}") from error
    except EOFError as error:
        raise TorchflopsError(f"{path}: the gzip stream is cut off. Copy or export the trace again.") from error
    except (zlib.error, gzip.BadGzipFile) as error:
        raise TorchflopsError(f"{path}: the gzip stream is damaged ({error})") from error
    except OSError as error:
        raise TorchflopsError(f"cannot read {path}: {error.strerror or type(error).__name__}") from error


def is_url(path: str) -> bool:
    return "://" in path


def _open(path: str) -> IO[bytes]:
    if not is_url(path):
        file = open(path, "rb")  # noqa: SIM115
        return file if file.seekable() else io.BytesIO(file.read())

    import fsspec

    system, location = fsspec.url_to_fs(path)
    return cast(IO[bytes], system.open(location))


def _read(file: IO[bytes], workers: int, progress: Progress | None) -> Trace:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    if magic == b"PAR1":
        from torchflops.parquet import read_parquet

        return read_parquet(file)

    text: Any = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
    start = text.read(_SNIFFED_BYTES)
    text.seek(0)
    if start.removeprefix(codecs.BOM_UTF8).lstrip()[:1] not in b"{[" or b'\n"ID","Process ID"' in start:
        from torchflops.counting.ncu_csv import MAX_CSV_BYTES, read_ncu_csv

        if len(content := text.read(MAX_CSV_BYTES + 1)) > MAX_CSV_BYTES:
            raise TorchflopsError(
                f"not a trace: it is neither Parquet nor JSON, and a CSV is limited to {MAX_CSV_BYTES >> 20} MiB"
            )
        return read_ncu_csv(content.decode("utf-8-sig", "replace"))

    from torchflops.kineto.reader import read_kineto

    return read_kineto(cast(IO[bytes], _Watched(text, file, size, progress)), workers)


class _Watched:
    """A stream that reports its progress through the file under it, and refuses a decompression bomb."""

    def __init__(self, text: IO[bytes], file: IO[bytes], size: int, progress: Progress | None) -> None:
        self._text, self._file, self._size, self._progress = text, file, size, progress

    def read(self, size: int) -> bytes:
        block = self._text.read(size)
        if self._text.tell() > max(2**26, MAX_COMPRESSION * self._file.tell()):
            raise TorchflopsError(f"not a trace: it unpacks to more than {MAX_COMPRESSION} times its size")
        if self._progress:
            self._progress(self._file.tell(), self._size)
        return block
