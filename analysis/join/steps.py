"""Finds a trace's steps on the host's timeline."""

import re

import numpy as np

from torchflops.columns import NONE, Array, Coded, Integers, Table, indices, take
from torchflops.trace.events import Events

_PROFILER_STEP = re.compile(r"ProfilerStep#(\d{1,18})$")


class StepSpans(Table):
    number: Integers
    start: Integers
    end: Integers


def step_spans(events: Events) -> StepSpans:
    """Ours, or else the profiler's, or else from one optimizer step's end to the next."""
    on_host = events.category.isin("label", "op")
    rows = indices(events.category.isin("step") & events.name.test(str.isdecimal))
    rows = rows if len(rows) else indices(on_host & events.name.test(_PROFILER_STEP.match))
    if len(rows):
        numbers = events.name[rows].map(lambda name: int(name.rpartition("#")[2])).array(np.int64)
        spans = StepSpans(
            number=numbers, start=events.start_ns[rows], end=events.start_ns[rows] + events.duration_ns[rows]
        )
        spans = spans[np.argsort(spans.start)]
        # Where the numbers start again, as with a new profile for each epoch, they go on from the last.
        return spans.assign(number=spans.number + np.cumsum((1 - np.diff(spans.number, prepend=-1)).clip(0)))
    rows = indices(on_host & events.name.test(lambda name: name.startswith("Optimizer.step#")))
    rows = rows[np.argsort(events.start_ns[rows])]
    rows = rows[events.name.codes[rows] == events.name.codes[rows[:1]]]
    ends = events.start_ns[rows] + events.duration_ns[rows]
    first = [events.start_ns[on_host].min()] if len(rows) else []
    return StepSpans(number=np.arange(len(rows)), start=np.array([*first, *ends[:-1]], np.int64), end=ends)


def step_numbers(events: Events, spans: StepSpans, launches: Array) -> Coded[int | None]:
    """A step owns what any thread launched during it."""
    time = take(events.start_ns, launches)
    begun = np.searchsorted(spans.start, time, "right") - 1
    inside = (launches != NONE) & (time <= take(spans.end, begun))
    return Coded.of(spans.number.tolist()).take(np.where(inside, begun, NONE), None)
