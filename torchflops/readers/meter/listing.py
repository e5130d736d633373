"""Finds a meter's files, among what a user names."""

import glob
import os
from collections.abc import Sequence

from torchflops.errors import TorchflopsError
from torchflops.files import StrPath
from torchflops.readers.listing import at_the_top, contents, has_a_traces_name, looks_like_a_trace, named, start_of
from torchflops.readers.meter_header import header_of
from torchflops.readers.opening import is_url

_SUFFIXES = (".csv", ".csv.gz")


def meter_files(sources: StrPath | Sequence[StrPath]) -> list[str]:
    """Empty if the sources are to be read as traces."""
    found = {source: _in(source) for source in named(sources)}
    files = list(dict.fromkeys(file for each in found.values() for file in each))
    if files and (others := [source for source, each in found.items() if not each and not _is_empty(source)]):
        why = "is not: analyse them one at a time" if start_of(others[0]) or contents(others[0]) else "cannot be read"
        raise TorchflopsError(f"{files[0]} is a meter's file, and {others[0]} {why}")
    return files


def ranks_beside(name: str) -> list[str]:
    """NAME.rankN.csv, as a job writes them for NAME.csv."""
    stem, suffix = os.path.splitext(name)
    pattern = f"{glob.escape(stem)}.rank[0-9]*{glob.escape(suffix)}"
    return sorted(filter(_is_meters, glob.glob(pattern) or glob.glob(f"{pattern}.gz")))


def _in(source: str) -> list[str]:
    if has_a_traces_name(source):
        return []
    if (names := contents(source)) is None:
        return [source] * _is_meters(source) if is_url(source) or os.path.exists(source) else ranks_beside(source)
    names = at_the_top(names, source)
    files = [name for name in names if name.endswith(_SUFFIXES) and _is_meters(name)]
    return [] if files and any(map(looks_like_a_trace, names)) else files


def _is_meters(name: str) -> bool:
    return header_of(start_of(name)) is not None


def _is_empty(name: str) -> bool:
    """As a rank leaves its file, if it is killed at once."""
    return os.path.isfile(name) and not os.path.getsize(name)
