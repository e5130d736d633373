"""Opens a trace of any kind, by its content."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from torchflops.errors import TorchflopsError
from torchflops.files import StrPath
from torchflops.parallel import available_workers
from torchflops.readers.formats import FORMATS
from torchflops.readers.opened import Opened, Progress
from torchflops.trace import Trace

_MAX_DECODERS = 8  # one process cuts the batches, and feeds no more


def read_traces(path: StrPath, *, parallel: bool = True, progress: Progress | None = None) -> list[Trace]:
    """One for each process in the file."""
    with opening(path, parallel=parallel, progress=progress) as opened:
        return next(each for each in FORMATS if each.recognises(opened)).read(opened)


@contextmanager
def opening(path: StrPath, *, parallel: bool = True, progress: Progress | None = None) -> Iterator[Opened]:
    """What goes wrong in the block is told with the file's name."""
    try:
        with _open(str(path)) as file:
            yield Opened(file, min(available_workers(), _MAX_DECODERS) if parallel else 1, progress)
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
