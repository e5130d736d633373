"""Improvements to a trace that is already whole. Each takes the events, and returns them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchflops.capture.saving.details import Details
from torchflops.columns import NONE, Array, Coded, indices, lookup, take
from torchflops.markers import TRITON
from torchflops.trace.events import (
    DEVICE_CATEGORIES,
    EventCategory,
    EventRecord,
    Events,
    events_from_records,
    from_attributes,
    to_attributes,
)
from torchflops.trace.spans import Spans

_HOST_SPANS: tuple[EventCategory, ...] = ("op", "label", "region", "module", "bench", "capture", "replay")


def with_details(events: Events, details: Details) -> Events:
    host = indices(events.category.isin(*_HOST_SPANS))

    def found(pairs: list[tuple[int, Any]], *categories: EventCategory) -> tuple[Array, Coded[Any]]:
        rows = take(host, lookup(events.external_id[host], np.array([number for number, _ in pairs], np.int64)))
        kept = take(events.category.isin(*categories), rows, False)
        return rows[kept], Coded.of(value for _, value in pairs)[kept]

    sizes = [(number, to_attributes({"list_elements": elements})) for number, elements in details["lists"]]
    return events.assign(
        attributes=events.attributes.replace(*found(sizes, "op")),
        name=events.name.replace(*found(details["labels"], "label")).distinct(),
        tensor_device=events.tensor_device.replace(*found(details["devices"], "op")).distinct(),
    )


def with_samples(events: Events, samples: list[dict[str, Any]]) -> Events:
    records = [
        EventRecord(
            category="sample",
            name="nvml",
            start_ns=each["start_ns"],
            duration_ns=0,
            device=each["device"],
            attributes=to_attributes(each["reading"]),
        )
        for each in samples
    ]
    return Events.concat([events, events_from_records(records)])


def with_readings(events: Events, readings: dict[str, dict[str, list[int]]]) -> Events:
    """Puts each reading into its `data` event, and takes out the work of reading, which is not the program's."""
    if not (is_note := events.category.isin("data")).any():
        return events
    notes, on_device = indices(is_note), indices(events.category.isin(*DEVICE_CATEGORIES))
    ours = (Spans(events, notes).around(np.arange(len(events))) != NONE) & ~is_note
    ours[on_device] = take(ours, events.host_calls(on_device), False)
    values = events.attributes[notes].map(lambda text: readings.get(str(from_attributes(text).get("reading")), {}))
    starts, durations = events.start_ns.copy(), events.duration_ns.copy()
    holders = Spans(events, events.category.isin("op", "replay")).around(notes)
    in_operator = take(events.category.isin("op"), holders, False)
    starts[notes], durations[notes] = starts[notes] + durations[notes], 0
    durations[holders[in_operator]] -= starts[notes[in_operator]] - starts[holders[in_operator]]
    starts[holders[in_operator]] = starts[notes[in_operator]]
    attributes = events.attributes.replace(notes, values.map(to_attributes))
    a_meters = is_note & events.name.isin("")
    return events.assign(start_ns=starts, duration_ns=durations, attributes=attributes)[~(ours | a_meters)]


def with_programs(events: Events, programs: dict[str, dict[str, Any]]) -> Events:
    """Gives each Triton launch its kernel's IR, of which a kernel without products needs only to show that."""

    def completed(text: str | None) -> str | None:
        launch = from_attributes(text)
        program = programs[launch.pop("program")]
        if program["ir"] and "tt.dot" not in program["ir"]:
            return to_attributes(launch | program | {"ir": "module {\n}", "grid": [], "scalars": {}})
        return to_attributes(launch | program)

    rows = indices(events.category.isin("op") & events.name.test(lambda name: name.startswith(TRITON)))
    return events.assign(attributes=events.attributes.replace(rows, events.attributes[rows].map(completed)).distinct())


def with_step_spans(events: Events, source: str | None, first_step: int, open_step: int | None) -> Events:
    """Turns the marks at each step's start and end into one event, for one source and for evaluation passes."""
    in_model = events.category.isin("module", "replay") | (events.forward_thread > 0)
    in_model |= events.name.test(lambda name: name.startswith("Torch-Compiled Region"))
    last_ns = (events.start_ns + events.duration_ns)[in_model].max(initial=0)
    steps = _spans(events, source, "step", lambda number: last_ns if number == open_step else None)
    steps = steps[steps.name.test(lambda name: int(name) >= first_step)]
    evaluations = _spans(events, "evaluation", "evaluation", lambda _: last_ns)
    return Events.concat([events[~events.category.isin("step_start", "step_end")], steps, evaluations])


def _spans(
    events: Events, source: str | None, category: EventCategory, open_end: Callable[[int], int | None]
) -> Events:
    """Of several marks at a step's start, the last counts."""
    is_mark = events.category.isin("step_start", "step_end")
    rows = indices(is_mark & events.attributes.test(lambda text: from_attributes(text).get("source") == source))
    rows = rows[np.argsort(events.start_ns[rows])]
    starts = {events.name.at(row): row for row in rows if events.category.at(row) == "step_start"}
    marked = {events.name.at(row): events.start_ns[row] for row in rows if events.category.at(row) == "step_end"}
    ends = {row: end for name, row in starts.items() if (end := marked.get(name) or open_end(int(name)))}
    spans = events[np.array(list(ends), np.int64)]
    return spans.assign(
        category=Coded.full(len(spans), category),
        duration_ns=(np.array(list(ends.values()), np.int64) - spans.start_ns).clip(0),
    )


def with_pool_threads_apart(events: Events, python_threads: list[int]) -> Events:
    """An operator's wall time already covers its pool threads, so what they dispatch must not count again."""
    operators, own = events.category.isin("op"), np.isin(events.thread, python_threads)
    if not (operators & ~own).any():
        return events
    autograd = np.unique(events.thread[operators & (events.forward_thread > 0)])
    others = indices(operators & ~own & ~np.isin(events.thread, autograd))
    computing = operators & own & events.name.test(lambda name: name.startswith("aten::"))
    on_their_own = events.thread[others[Spans(events, computing, any_thread=True).around(others) == NONE]]
    helping = others[~np.isin(events.thread[others], on_their_own)]
    return events.assign(category=events.category.replace(helping, Coded.full(len(helping), "pool_op")))
