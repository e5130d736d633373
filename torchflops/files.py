"""Output files: checked before work starts, and never half-written under their final name."""

import gzip
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torchflops.errors import NameTakenError, TorchflopsError

StrPath = str | os.PathLike[str]
_OTHER_FORMATS = (".json", ".gz", ".csv", ".txt", ".html", ".png", ".svg", ".py", ".sqlite", ".zip")
_A_DESCRIPTOR = re.compile(r"/dev/(std(in|out|err)$|fd/)|/proc/[^/]+/fd/")


def timestamped(stem: str) -> Path:
    """A name in the working folder that nothing else picks, even in the same second."""
    return Path(f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}.parquet")


def check_trace_name(path: Path) -> None:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise TorchflopsError(f"cannot write {path.name}: a trace is Parquet, so name it .parquet")


def checked_output(path: StrPath, *, overwrite: bool, inputs: Iterable[StrPath] = ()) -> Path:
    """The absolute path of an output that can be written, so that it survives a change of working folder."""
    if _A_DESCRIPTOR.match(os.path.abspath(path)):  # it would resolve to the file that the shell appends to
        raise TorchflopsError(f"cannot write {path}: it is an open stream, not a file")
    if os.fspath(path) == "-" or os.fspath(path).startswith("--"):
        raise TorchflopsError(f"cannot write {path}: give the name of a file, not an option or a stream")
    output = Path(path).expanduser().resolve()
    with explained(path):
        if output.exists():
            if not output.is_file():
                raise TorchflopsError(f"cannot write {path}: it is a folder or a device, not a file")
            if any(os.path.exists(source) and output.samefile(source) for source in map(_local_file, inputs)):
                raise TorchflopsError(f"cannot write {path}: it is also an input")
            if not overwrite:
                raise TorchflopsError(
                    f"{path} already exists; choose another name, or replace it with --force, or in Python with "
                    "overwrite=True"
                )
        tempfile.TemporaryFile(dir=output.parent).close()
    return output


def _local_file(source: StrPath) -> str:
    """What an input reads, if it is standard input or a URL of this machine."""
    name = os.fspath(source)
    if "://" in name:
        return os.path.expanduser(re.sub(r"^(file|local):(//)?", "", name.rpartition("::")[2]))
    return "/dev/stdin" if name == "-" else os.path.expanduser(name)


@contextmanager
def atomic(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """A temporary name that becomes `path` when the block succeeds."""
    temporary = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        with explained(path):
            if replaces := path.exists():
                temporary.touch(0o600)
            yield temporary
            with temporary.open("r+b") as written:  # Windows syncs only a file that is open for writing
                os.fsync(written.fileno())
            if replaces:
                shutil.copymode(path, temporary)
            if overwrite or _link_or_rename(temporary, path):
                temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, chunks: Iterable[str], *, overwrite: bool = True) -> None:
    """As UTF-8, and compressed if the name ends in .gz."""
    opener: Any = partial(gzip.open, compresslevel=3) if path.suffix == ".gz" else open
    with (
        atomic(path, overwrite=overwrite) as temporary,
        opener(temporary, "wt", encoding="utf-8", errors="replace", newline="") as file,
    ):
        file.writelines(chunks)


def _link_or_rename(temporary: Path, path: Path) -> bool:
    """Claim `path` against other writers. True where the file system has no links, so a rename must do."""
    try:
        os.link(temporary, path)
    except OSError:
        if not path.exists():
            return True
        spare = temporary.replace(path.with_stem(f"{path.stem}-{os.getpid()}"))
        raise NameTakenError(f"another program wrote {path} meanwhile; this trace is in {spare}") from None
    return False


@contextmanager
def explained(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TorchflopsError(f"cannot write {path}: {error.strerror or error}") from error


def saved_text(text: str, path: StrPath | None, inputs: Sequence[StrPath]) -> str:
    """Saves it if there is a path, which may hold an older report but no input."""
    if path is not None:
        write_text(checked_output(path, overwrite=True, inputs=inputs), [text])
    return text
