"""Cuts a Chrome trace, in any layout, into small JSON documents that decode independently."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import IO

from torchflops.errors import TorchflopsError

BATCH_BYTES = 2**21
MAX_EVENT_BYTES = 2**26

_OPENING = b'{"traceEvents":['
# The bare quote cannot stand inside a string, so this is a gap between two objects of some list.
_BETWEEN_OBJECTS = re.compile(rb'\}\s*,\s*(?=\{\s*"\w)')


def batches(file: IO[bytes]) -> Iterator[bytes]:
    """Documents that each hold some of the events; the first and the last also hold the trace's other keys."""
    pending = file.read(BATCH_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    if not pending:
        raise TorchflopsError("the file is empty")
    if pending[:1] not in b"{[":
        raise TorchflopsError("not a trace: it does not start as JSON")
    opening, closing = (b'{"traceEvents":', b"}") if pending.startswith(b"[") else (b"", b"")
    while block := file.read(BATCH_BYTES):
        if gap := _gap_between_events(block):
            yield b"".join((opening, pending, block[: gap.start()], b"}]}"))
            opening, pending = _OPENING, block[gap.end() :]
        elif len(pending := pending + block) > MAX_EVENT_BYTES:
            raise TorchflopsError(f"not a trace: {MAX_EVENT_BYTES >> 20} MiB pass without the end of an event")
    yield b"".join((opening, pending, closing))


def _gap_between_events(block: bytes) -> re.Match[bytes] | None:
    for _, gap in zip(range(1000), _BETWEEN_OBJECTS.finditer(block), strict=False):
        following = block[gap.end() : gap.end() + 2**16].decode(errors="replace")
        if following.removeprefix("{").lstrip().startswith('"ph"'):
            return gap
        try:
            if "ph" in json.JSONDecoder().raw_decode(following)[0]:
                return gap
        except (ValueError, RecursionError):
            continue
    return None
