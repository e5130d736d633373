"""NVTX ranges as labels, and those of `emit_nvtx` as operators."""

import re

import msgspec
import numpy as np

from torchflops.columns import NONE, Coded, apply, indices
from torchflops.readers.nsys.database import Database
from torchflops.trace.events import Events, event_table
from torchflops.trace.spans import Spans

_IS_A_RANGE = "eventType IN (59, 60, 70, 71) AND end >= start"  # pushed or started, also through NVTXT
_OF_TORCH = re.compile(
    r", (?:seq = (\d{1,18})(?:, op_id = \d+)?|op_id = \d+|(?=sizes = ))(?:,? ?sizes = (\[[][\d, ]*\]))?"
)
_OPERATOR = re.compile(r"[a-z_]\w*::|triton_\w+$")


def ranges(database: Database) -> Events:
    text = "ifnull(text, (SELECT value FROM StringIds WHERE id = {}))".format(
        *database.optional("NVTX_EVENTS", "textId")
    )
    rows = database.rows_of("NVTX_EVENTS", f"start, end, globalTid, {text}", _IS_A_RANGE)
    *numbers, texts = zip(*rows, strict=True) if rows else [()] * 4
    start, end, thread = (np.array([each or 0 for each in column], np.int64) for column in numbers)
    parts = [_parts(str(text or "unnamed")) for text in texts]
    names, sizes = Coded.of(each[0] for each in parts), Coded.of(each[1] for each in parts)
    sequence, of_torch = (np.array([each[at] for each in parts], np.int64) for at in (2, 3))
    is_op = (sequence != NONE) | ((of_torch > 0) & names.test(_OPERATOR.match))
    events = event_table(
        len(rows),
        category=Coded(is_op, ["label", "op"]),
        name=names,
        input_dims=sizes.map(_dims),
        start_ns=start,
        duration_ns=end - start,
        thread=thread,
        sequence=sequence,
    )
    return _with_backward_nodes(events.assign(input_types=apply(_types, events.input_dims)))


def _parts(text: str) -> tuple[str, str | None, int, bool]:
    """The name, the sizes, autograd's number, and whether torch made the range."""
    if not (found := _OF_TORCH.search(text)):
        return text, None, NONE, False
    return text[: found.start()], found[2], int(found[1] or NONE), True


def _dims(sizes: str | None) -> str | None:
    try:
        return msgspec.json.encode(msgspec.json.decode(sizes or "", type=list[list[int]])).decode()
    except msgspec.DecodeError:
        return None


def _types(dims: str | None) -> str | None:
    """An argument without sizes may be anything, and a scalar without a value is taken so."""
    return (
        dims and msgspec.json.encode(["unknown" if each else "Scalar" for each in msgspec.json.decode(dims)]).decode()
    )


def _with_backward_nodes(events: Events) -> Events:
    """Kineto tells a node from a forward operator by its forward thread. Here the engine's range names it."""
    numbered = indices(events.sequence != NONE)
    engine = Spans(events, events.name.test(lambda name: name.startswith("autograd::engine::"))).around(numbered)
    is_node = apply(lambda own, outer: outer.endswith(f": {own}"), events.name[numbered], events.name.take(engine, ""))
    forward_thread = np.full(len(events), NONE, np.int32)
    forward_thread[numbered[is_node.array(bool)]] = 1
    return events.assign(forward_thread=forward_thread)
