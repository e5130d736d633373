"""Cuts a Chrome trace, in any layout, into small JSON documents that decode independently."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO

from torchflops.errors import TorchflopsError
from torchflops.readers.opened import Opened

BATCH_BYTES = 2**20
MAX_EVENT_BYTES = 2**26

_OPENING = b'{"traceEvents":['
# The bare quote cannot stand inside a string, so this is a seam between two objects of some list.
_BETWEEN_OBJECTS = re.compile(rb'\}\s*,\s*(?=\{\s*"\w)')
_EVENT = re.compile(rb'\{\s*"ph"')


def batches(file: IO[bytes] | Opened) -> Iterator[bytes]:
    """Documents that each hold some of the events; the first and the last also hold the trace's other keys."""
    start = file.read(BATCH_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    if not start:
        raise TorchflopsError("the file is empty")
    pending: bytes | memoryview = start
    opening, closing = (b'{"traceEvents":', b"}") if start.startswith(b"[") else (b"", b"")
    while block := file.read(BATCH_BYTES):
        if seam := _seam_between_events(block):
            yield b"".join((opening, pending, memoryview(block)[: seam.start()], b"}]}"))
            opening, pending = _OPENING, memoryview(block)[seam.end() :]
        elif len(pending := b"".join((pending, block))) > MAX_EVENT_BYTES:
            raise TorchflopsError(f"not a trace: {MAX_EVENT_BYTES >> 20} MiB pass without the end of an event")
    yield b"".join((opening, pending, closing))


def _seam_between_events(block: bytes) -> re.Match[bytes] | None:
    for _, seam in zip(range(1000), _BETWEEN_OBJECTS.finditer(block), strict=False):
        if _EVENT.match(block, seam.end()):
            return seam
        try:  # its keys may be in another order
            following = block[seam.end() : seam.end() + 2**14].decode(errors="replace")
            if "ph" in json.JSONDecoder().raw_decode(following)[0]:
                return seam
        except (ValueError, RecursionError):
            continue
    return None
