"""The line of the user's or the model's code that each launch belongs to."""

import re
import sys

import numpy as np

from torchflops.analysis.join.context import Context
from torchflops.analysis.join.tables import Source
from torchflops.columns import NONE, Array, Coded, Groups, indices, lookup, take
from torchflops.names import PLUMBING
from torchflops.trace.events import Events, from_attributes
from torchflops.trace.spans import Spans

_FRAME = re.compile(r"(?:.*[/\\](?:site|dist)-packages[/\\])?(.+)\((\d+)\): (.*)")
_GENERATED = re.compile(r"<frozen |<eval_with_key|.*(torchinductor_|/lib/python\d)")
_CALLED_FROM_PYTHON = re.compile(r"(?!autograd::|torch::)\w+::\w+$|Optimizer\.step#")


def sources(events: Events, context: Context, rows: Array) -> Coded[Source | None]:
    """For host events: from `record`'s marks, or else from a stock trace's stacks."""
    marked = indices(events.attributes.test(lambda text: text and '"line":' in text))
    if len(marked):
        return _from_marks(events, context, rows, marked).distinct()
    frames = indices(events.category.isin("python"))
    frames = frames[events.name[frames].test(_of_frame)]
    return events.name.take(context.owner(Spans(events, frames), rows), "").map(_of_frame).distinct()


def _from_marks(events: Events, context: Context, rows: Array, marked: Array) -> Coded[Source | None]:
    """A module or region names its own line. A `line` event names that of the call that it lies in."""
    is_instant = events.category[marked].isin("line")
    spans, instants = marked[~is_instant], marked[is_instant]
    instants = instants[np.argsort(events.start_ns[instants])]
    is_aten = events.name.test(lambda name: name.startswith("aten::"))
    calls = Spans(events, is_aten).outermost().around(instants)
    calls = np.where(calls == NONE, Spans(events, events.name.test(_CALLED_FROM_PYTHON.match)).around(instants), calls)
    # An optimizer's step may hold a closure's lines. Its own comes last.
    calls, tellers = np.append(calls[::-1], spans), np.append(instants[::-1], spans)
    teller = take(tellers, lookup(calls, context.owner(Spans(events, np.unique(calls[calls != NONE])), rows)))

    forwards = context.forward_or_self(rows)
    inside = _first_inside(events, np.where(forwards == rows, NONE, forwards), instants)
    near = np.where(np.isin(forwards, calls), NONE, inside)
    lacking = indices((teller == NONE) & (near == NONE) & (rows != NONE))
    outside = instants[Spans(events, events.category.isin("module")).around(instants) == NONE]
    near[lacking] = _latest_before(events, forwards[lacking], outside)
    guessed = indices(near != NONE)
    nearest = events.attributes[near[guessed]].map(lambda text: _of_mark(text, True))
    return events.attributes.take(teller, None).map(_of_mark).replace(guessed, nearest)


def _first_inside(events: Events, forwards: Array, instants: Array) -> Array:
    """A custom or compiled function has one backward node for all its lines."""
    own = np.unique(forwards[forwards != NONE])
    own = own[~events.name[own].test(lambda name: name.startswith("aten::"))]
    holders, first = np.unique(Spans(events, own).around(instants), return_index=True)
    return np.where(forwards == NONE, NONE, take(instants[first], lookup(holders, forwards)))


def _latest_before(events: Events, rows: Array, instants: Array) -> Array:
    """On the same thread. Before its first line, that one."""
    found = np.full(len(rows), NONE)
    for asked in Groups.of(events.thread[rows]).rows():
        if len(own := instants[events.thread[instants] == events.thread[rows[asked[0]]]]):
            latest = np.searchsorted(events.start_ns[own], events.start_ns[rows[asked]], "right") - 1
            found[asked] = own[latest.clip(0)]
    return found


def _of_mark(text: str | None, near: bool = False) -> Source | None:
    said = from_attributes(text)
    return Source(str(said["line"]), str(said.get("function")), near or "near" in said) if "line" in said else None


def _of_frame(name: str) -> Source | None:
    if not (found := _FRAME.fullmatch(name)) or _GENERATED.match(path := found[1].replace("\\", "/")):
        return None
    package = path.partition("/")[0].removesuffix(".py")
    if package in PLUMBING or package in sys.stdlib_module_names:
        return None
    is_absolute = re.match(r"/|\w:/|(home|Users|root)/", path)
    return Source(f"{path.rpartition('/')[2] if is_absolute else path}:{found[2]}", found[3], True)
