"""Tells a meter's file by its header, however a spreadsheet or pandas saved it again."""

import re
from typing import NamedTuple, NoReturn

from torchflops.errors import TorchflopsError
from torchflops.readers.opened import Opened

_TELLING = {"step_us", "world_size"}  # no table that `analyze` writes has both
_FIRST_LINES = 10


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: int
    """Counted from 1: a title may stand above it."""


def header_of(start: bytes) -> Header | None:
    for number, line in enumerate(start.splitlines()[:_FIRST_LINES], 1):
        text = line.decode(errors="replace")
        delimiter = max(",;\t", key=text.count)
        names = [re.sub(r"\W", "", name).lower() for name in text.split(delimiter)]
        if _TELLING.issubset(names):
            return Header(names, delimiter, number)
    return None


def read(opened: Opened) -> NoReturn:
    """Called where a trace is needed."""
    raise TorchflopsError("not a trace, but a meter's steps; give the file's name to `torchflops analyze`")
