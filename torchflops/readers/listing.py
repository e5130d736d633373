"""Finds the traces in a folder, a glob or a URL."""

import glob
import os
from collections.abc import Sequence

from torchflops.errors import TorchflopsError
from torchflops.files import StrPath
from torchflops.readers.formats import FORMATS
from torchflops.readers.opening import is_url

SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)


def named(sources: StrPath | Sequence[StrPath]) -> list[str]:
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    return [os.path.expanduser(os.fspath(each)) for each in listed]


def trace_files(sources: StrPath | Sequence[StrPath]) -> list[str]:
    return list(dict.fromkeys(file for name in named(sources) for file in _listed(name) or [name]))


def _listed(source: str) -> list[str] | None:
    if (names := contents(source)) is None:
        return None
    if not (names := [name for name in names if name.endswith(SUFFIXES)]):
        raise TorchflopsError(f"no trace ({', '.join(SUFFIXES)}) found in {source}")
    exported = {name.removesuffix(".sqlite") + ".nsys-rep" for name in names if name.endswith(".sqlite")}
    return [name for name in names if name not in exported]


def contents(source: str) -> list[str] | None:
    """The files in a folder, a glob or a URL of either; None if `source` is one file."""
    if is_url(source):
        import fsspec

        try:
            system, location = fsspec.url_to_fs(source)
            if system.isfile(location):
                return None
            listed = system.ls(location, detail=False) if system.isdir(location) else system.glob(location)
        except (ImportError, OSError, ValueError) as error:
            raise TorchflopsError(f"cannot read {source}: {error}") from error
        names = [system.unstrip_protocol(name) for name in listed]
    elif os.path.isdir(source):
        names = glob.glob(os.path.join(glob.escape(source), "*"))
    elif os.path.exists(source) or not glob.has_magic(source):
        return None
    else:
        names = glob.glob(source)
    return sorted(names, key=lambda name: (len(name), name))
