"""The table of what happened, a row for each event."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, get_args

import msgspec
import numpy as np

from torchflops.columns import NONE, Coded, Column, Integers, Mask, Rows, Table, indices, lookup, take

MAX_EVENTS = 100_000_000

DeviceCategory = Literal["kernel", "memcpy", "memset"]
EventCategory = Literal[
    DeviceCategory,
    "op",
    "pool_op",
    "runtime",
    "label",
    "python",
    "module",
    "line",
    "step",
    "evaluation",
    "step_start",
    "step_end",
    "region",
    "capture",
    "replay",
    "bench",
    "data",
    "import",
    "bookkeeping",
    "sample",
    "memory",
    "window",
    "gpu_user_annotation",
]
"""Those that we act on. Kineto's others keep their names."""
DEVICE_CATEGORIES: tuple[DeviceCategory, ...] = get_args(DeviceCategory)
Json = Coded[str | None]


class Events(Table):
    """docs/trace-format.md says what each column holds. An absent number is NONE."""

    category: Coded[EventCategory]
    name: Coded[str]
    input_dims: Json
    input_types: Json
    input_values: Json
    input_strides: Json
    tensor_device: Coded[str | None]
    grid: Json
    block: Json
    attributes: Json
    start_ns: Integers
    duration_ns: Integers
    thread: Integers
    device: Integers
    stream: Integers
    correlation: Integers
    external_id: Integers
    sequence: Integers
    forward_thread: Integers
    bytes: Integers
    profiler_flops: Integers

    @property
    def differentiable(self) -> Mask:
        """Only an operator that runs with gradients enabled has a sequence number and no forward thread."""
        return self.category.isin("op") & (self.sequence != NONE) & (self.forward_thread <= 0)

    def renumbered(self, shift: int) -> "Events":
        """With `correlation` out of the way of another trace's."""
        numbers = self.correlation.astype(np.int64)
        return self.assign(correlation=np.where(numbers == NONE, NONE, numbers + shift))

    def host_calls(self, on_device: Rows) -> Rows:
        """The runtime call that started each kernel or copy.

        By `correlation` alone: `External id` means different things in different torch versions, and a runtime call
        that Kineto does not know is named INVALID.
        """
        calls = indices(self.category.isin("runtime"))
        return take(calls, lookup(self.correlation[calls], self.correlation[on_device]))


_NARROW = ("device", "forward_thread")
INTEGER_COLUMNS: dict[str, Any] = {
    name: np.int32 if name in _NARROW else np.int64 for name, kind in Events.__annotations__.items() if kind == Integers
}
IDENTIFIERS = ("thread", "stream", "correlation", "external_id", "sequence")
"""Readers may hold these `narrowed`."""
TEXT_COLUMNS = tuple(name for name in Events.declared() if name not in INTEGER_COLUMNS)


def event_table(length: int, **known: Column) -> Events:
    """Events with the given columns, and every other column absent."""
    text = {name: Coded.full(length, None) for name in TEXT_COLUMNS}
    integers = {name: np.broadcast_to(dtype(NONE), length) for name, dtype in INTEGER_COLUMNS.items()}
    return Events(**text, **integers).assign(**known)


class EventRecord(TypedDict, total=False):
    category: EventCategory
    name: str
    start_ns: int
    duration_ns: int
    thread: int
    device: int
    stream: int
    correlation: int
    grid: str
    block: str
    attributes: str | None


def events_from_records(records: Sequence[EventRecord]) -> Events:
    """Events from a few dictionaries with the same keys."""

    def column(name: str) -> Column:
        values: list[Any] = [record.get(name) for record in records]
        return Coded.of(values) if name in TEXT_COLUMNS else np.array(values, INTEGER_COLUMNS[name])

    return event_table(len(records), **{name: column(name) for name in (records[0] if records else ())})


def to_attributes(attributes: dict[str, Any]) -> str | None:
    return msgspec.json.encode(attributes).decode() if attributes else None


def from_attributes(text: str | None) -> dict[str, Any]:
    return msgspec.json.decode(text, type=dict[str, Any]) if text else {}
