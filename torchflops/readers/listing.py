"""Finds the traces in a folder, a glob, an archive or a URL."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchflops.errors import TorchflopsError, plural
from torchflops.files import StrPath
from torchflops.readers.formats import FORMATS
from torchflops.readers.opened import COMPRESSED_SUFFIXES, check_expansion
from torchflops.readers.opening import file_system, is_url, opening

_PLAIN = tuple(suffix for each in FORMATS for suffix in each.suffixes)
_SUFFIXES = tuple(suffix + packed for suffix in _PLAIN for packed in ("", *COMPRESSED_SUFFIXES))
_ARCHIVES = {".zip": "zip"} | dict.fromkeys(
    [".tgz", ".txz", ".tbz2", ".tar", *(f".tar{each}" for each in COMPRESSED_SUFFIXES)], "tar"
)
_IN_A_TRACE = re.compile(rb'^(PAR1|SQLite|NVIDIA)|"(traceEvents|schemaVersion|deviceProperties|ph)"')
_NAMED = 5


class Listing(NamedTuple):
    files: list[str]
    notes: list[str]
    """Of what lies beside them and is not read."""


def named(sources: StrPath | Sequence[StrPath]) -> list[str]:
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    return [os.path.expanduser(os.fspath(each)) for each in listed]


def has_a_traces_name(name: str) -> bool:
    return _path_of(name).lower().endswith(_SUFFIXES)


def trace_files(sources: StrPath | Sequence[StrPath]) -> Listing:
    files, skipped = list[str](), list[str]()
    for source in named(sources):
        names = contents(source)
        files += (own := [source] if names is None else _traces_among(names, source))
        skipped += set(names or ()) - set(own)
    skipped = sorted(set(skipped) - set(files))
    more = f" and {plural(len(skipped) - _NAMED, 'more file')}" * (len(skipped) > _NAMED)
    note = f"Not read: {', '.join(skipped[:_NAMED])}{more}. Name a file to read it."
    return Listing(list(dict.fromkeys(files)), [note] * bool(skipped))


def _traces_among(names: list[str], source: str) -> list[str]:
    """A folder's own traces come before those of the folders in it, and an export before its report."""
    if not (traces := list(filter(has_a_traces_name, names))):
        raise TorchflopsError(f"no trace ({', '.join(_PLAIN)}) found in {source}")
    if len(own := at_the_top(traces, source)) < len(traces) and any(map(looks_like_a_trace, own)):
        traces = own
    exported = {name.removesuffix(".sqlite") + ".nsys-rep" for name in traces if name.endswith(".sqlite")}
    return [name for name in traces if name not in exported]


def at_the_top(names: list[str], source: str) -> list[str]:
    """Of a local folder's files, those that are in no folder or archive below it."""
    if not os.path.isdir(source):
        return names
    return [each for each in names if not is_url(each) and os.path.samefile(os.path.dirname(each), source)]


def looks_like_a_trace(name: str) -> bool:
    """A training run's folder holds other JSON too."""
    return has_a_traces_name(name) and bool(_IN_A_TRACE.search(start_of(name)))


def start_of(name: str) -> bytes:
    if not (is_url(name) or os.path.isfile(name)):  # a pipe can be read only once
        return b""
    try:
        with opening(name) as opened:
            return opened.start
    except TorchflopsError:  # whoever reads it will say why
        return b""


def contents(source: str) -> list[str] | None:
    """The files at any depth, with each archive's members in its place. None if `source` is one plain file."""
    if is_url(source):
        names = _at_url(source)
    elif os.path.isdir(source):
        names = [os.path.join(folder, name) for folder, own in _visible(source) for name in own]
    elif os.path.exists(source) or not glob.has_magic(source):
        names = None
    else:
        matches = glob.glob(source, recursive=True)
        names = [name for each in matches for name in (contents(each) or () if os.path.isdir(each) else [each])]
    if names is None:
        return _members(source) if _archive(source) and (is_url(source) or os.path.exists(source)) else None
    opens = not any(map(has_a_traces_name, names))  # beside traces, an archive is most likely their copy
    names = [each for name in names for each in (_members(name) if opens and _archive(name) else [name])]
    return sorted(set(names), key=lambda name: (len(name), name))


def _visible(top: str) -> list[tuple[str, list[str]]]:
    """Links are followed, to each folder once, and not upwards."""
    found, seen = [], {str(each) for each in (Path(top).resolve() / "_").parents}
    for folder, inside, files in os.walk(top, followlinks=True):
        by_target = {os.path.realpath(os.path.join(folder, each)): each for each in inside if not each.startswith(".")}
        inside[:] = [name for target, name in by_target.items() if target not in seen]
        seen.update(by_target)
        found.append((folder, [each for each in files if not each.startswith(".")]))
    return found


def _path_of(name: str) -> str:
    """Of a chained URL, the innermost, and of a web address what precedes its query."""
    path = name.partition("::")[0] if is_url(name) else name
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def _archive(name: str) -> str | None:
    return next((kind for suffix, kind in _ARCHIVES.items() if _path_of(name).lower().endswith(suffix)), None)


def _members(archive: str) -> list[str]:
    return _at_url(f"{_archive(archive)}://**::{archive if is_url(archive) else os.path.abspath(archive)}") or []


def _at_url(url: str) -> list[str] | None:
    inner, link, outer = url.partition("::")
    try:
        with file_system(url) as (system, location):
            if location and not inner.endswith("/") and system.isfile(location):  # a web folder is a page too
                return None
            found = (
                system.glob(location, detail=True) if glob.has_magic(location) else system.find(location, detail=True)
            )
            sizes = {name: each.get("size") or 0 for name, each in found.items() if each["type"] == "file"}
            if os.path.isfile(outer):
                check_expansion(sum(sizes.values()), os.path.getsize(outer))
            names = [name for name in sizes if not os.path.basename(name).startswith(".")]
            scheme = inner.partition("://")[0]
            return [f"{scheme}://{name}::{outer}" if link else system.unstrip_protocol(name) for name in names] or None
    except TorchflopsError as error:
        raise TorchflopsError(f"{outer or url}: {error}") from error
