"""Opens a trace of any kind, by its content."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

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
    except OSError as error:
        raise TorchflopsError(f"cannot read {path}: {error.strerror or type(error).__name__}") from error


def is_url(path: str) -> bool:
    return "://" in path


@contextmanager
def file_system(url: str) -> Iterator[tuple[Any, str]]:
    """With the path inside it. fsspec's back ends fail in every way: a missing package, a bad archive, a dead host."""
    import fsspec.compression

    # fsspec would tell a tar's compression by a few suffixes, and unpack it without a limit.
    fsspec.compression.register_compression(__name__, _unpacked, [], force=True)
    tar = {"tar": {"compression": __name__}} if url.startswith("tar://") and "::" in url else {}
    try:
        yield fsspec.url_to_fs(url, skip_instance_cache=True, **tar)  # a forked worker must not share an open archive
    except TorchflopsError:
        raise
    except Exception as error:
        cause = "no such file" if isinstance(error, FileNotFoundError) else str(error) or type(error).__name__
        cause = "its server gives only whole files, so download it first" if "range requests" in cause else cause
        raise TorchflopsError(f"cannot open the URL: {cause}") from error


def _unpacked(file: IO[bytes]) -> IO[bytes]:
    if not (opened := Opened(file, 1, None)).is_packed:
        file.seek(0)
        return file
    copy = tempfile.TemporaryFile()  # noqa: SIM115, the file system closes it
    shutil.copyfileobj(opened, copy)
    copy.seek(0)
    return copy


@contextmanager
def _open(path: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        if is_url(path):
            with file_system(path) as (system, location):  # an archive closes with its file system, so that is kept
                file = stack.enter_context(system.open(location))
        else:
            file = stack.enter_context(open(0 if path == "-" else path, "rb", closefd=path != "-"))
        yield file if file.seekable() and getattr(file, "size", 0) is not None else io.BytesIO(file.read())
