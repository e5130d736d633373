"""Decodes one batch of a Chrome trace into columns. This is the only loop over events, and it runs in workers."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, field

from torchflops.columns import NONE, Array, Coded, Integers, Table, narrowed
from torchflops.errors import ForeignFileError, TorchflopsError
from torchflops.readers.kineto.repair import repairs

_NULL, _ZERO = Raw(b"null"), Raw(b"0")
# From here on a float64 of microseconds no longer resolves nanoseconds, or whole microseconds.
_FLOAT_LIMIT_US, _WHOLE_LIMIT_US = 2**43, 2**53


class Arguments(msgspec.Struct, gc=False, omit_defaults=True):
    """The arguments that are kept. Those that are not a column of the trace go into `attributes`."""

    correlation: int | None = None
    external_id: int | None = field(default=None, name="External id")
    sequence: int | None = field(default=None, name="Sequence number")
    forward_thread: int | None = field(default=None, name="Fwd thread id")
    input_dims: Raw = field(default=_NULL, name="Input Dims")
    input_dims_until_2021: Raw = field(default=_NULL, name="Input dims")
    input_types: Raw = field(default=_NULL, name="Input type")
    input_values: Raw = field(default=_NULL, name="Concrete Inputs")
    input_strides: Raw = field(default=_NULL, name="Input Strides")
    grid: Raw = _NULL
    block: Raw = _NULL
    device: Any = None
    stream: Any = None
    bytes: Any = None
    tensor_device: str | None = None
    attributes: dict[str, Any] | None = None  # with the last, from a timeline that we exported
    registers: Any = field(default=None, name="registers per thread")
    shared_memory: Any = field(default=None, name="shared memory")
    graph_id: Any = field(default=None, name="graph id")
    graph_node_id: Any = field(default=None, name="graph node id")
    kernel: Any = None
    kernel_kwargs: Any = None
    finished: Any = None
    python_module: Any = field(default=None, name="Python module id")
    collective: Any = field(default=None, name="Collective name")
    collective_elements: Any = field(default=None, name="In msg nelems")
    collective_results: Any = field(default=None, name="Out msg nelems")
    collective_group: Any = field(default=None, name="Process Group Name")
    collective_ranks: Any = field(default=None, name="Group size")
    dtype: Any = None
    memory_device_type: Any = field(default=None, name="Device Type")
    memory_device: Any = field(default=None, name="Device Id")
    memory_change: Any = field(default=None, name="Bytes")
    allocated: Any = field(default=None, name="Total Allocated")
    reserved: Any = field(default=None, name="Total Reserved")


_NO_ARGUMENTS = Arguments()


class _Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    tid: int | str | None = None
    ts: Raw = _ZERO
    dur: float | None = None
    args: Arguments | None = None


class _Document(msgspec.Struct, gc=False):
    events: list[_Event] | None = field(default=None, name="traceEvents")
    devices: Any = field(default=None, name="deviceProperties")
    distributed: Any = field(default=None, name="distributedInfo")
    base_ns: int | None = field(default=None, name="baseTimeNanoseconds")
    torchflops: Any = None
    host_name: Any = None
    cuda_runtime_version: Any = None
    cuda_driver_version: Any = None
    cupti_version: Any = None
    hip_runtime_version: Any = None


class Decoded(Table):
    identity: Coded[tuple[str | None, str | None, int | str | None]]
    """The category, name and thread."""
    arguments: Coded[bytes]
    """JSON, without the three that never repeat."""
    start_ns: Integers
    duration_ns: Integers
    correlation: Integers
    external_id: Integers
    sequence: Integers


@dataclass(frozen=True)
class Batch:
    events: Decoded
    facts: dict[str, Any]


_decode_document = msgspec.json.Decoder(_Document, strict=False).decode
_encode = msgspec.json.Encoder().encode


def decode_batch(text: bytes | memoryview) -> Batch:
    try:
        document = _parse(text)
        if document.events is None:
            raise ForeignFileError("not a trace: the JSON has no traceEvents")
        facts = {name: value for name, value in msgspec.structs.asdict(document).items() if value is not None}
        return Batch(_columns(facts.pop("events")), facts)
    except RecursionError:
        raise TorchflopsError("not a trace: the JSON is nested past Python's recursion limit") from None
    except (ArithmeticError, ValueError) as error:
        raise TorchflopsError(f"not a valid trace: {error}") from None


def _parse(batch: bytes | memoryview) -> _Document:
    try:
        return _decode_document(batch)
    except ValueError as error:
        failure = error
    for text in repairs(bytes(batch)):
        try:
            return _decode_document(text)
        except ValueError as error:
            failure = error
    if isinstance(failure, msgspec.ValidationError):
        raise failure
    position = re.search(r"\(byte (\d+)\)", str(failure))
    # A killed job can leave zeros at the end, and a bare list has been given a closing brace.
    if not position or (len(text[int(position[1]) :].rstrip(b"\0 \r\n")) <= 1 and "comma" not in str(failure)):
        raise TorchflopsError("the trace is cut off: it ends before its last event does. Copy or export it again.")
    near = text[max(0, int(position[1]) - 60) : int(position[1]) + 20].decode(errors="replace")
    raise TorchflopsError(f"not a valid trace: the JSON is damaged near {' '.join(near.split())!r}")


def _columns(events: list[_Event]) -> Decoded:
    events = [event for event in events if event.ph == "X" or event.name == "[memory]"]
    arguments = [event.args or _NO_ARGUMENTS for event in events]
    numbers = {
        "correlation": _integers([each.correlation for each in arguments]),
        "external_id": _integers([each.external_id for each in arguments]),
        "sequence": _integers([each.sequence for each in arguments]),
    }
    for each in arguments:  # what remains repeats from call to call
        each.correlation = each.external_id = each.sequence = None
    durations = np.array([event.dur or 0.0 for event in events])
    if not np.all(np.abs(durations) < 2**62 / 1000):
        raise ValueError("an event's duration is out of range")
    return Decoded(
        identity=Coded.of([(event.cat, event.name, event.tid) for event in events]),
        arguments=Coded.of(map(_encode, arguments)),
        start_ns=_nanoseconds(b"[%s]" % b",".join([event.ts for event in events])),
        duration_ns=np.rint(durations * 1000).clip(0).astype(np.int64),
        **numbers,
    )


def _integers(values: list[int | None]) -> Array:
    return narrowed(np.array([NONE if value is None else value for value in values], np.int64))


def _nanoseconds(microseconds: bytes) -> Array:
    times = np.array(msgspec.json.decode(microseconds, type=list[float], strict=False))
    limit = _FLOAT_LIMIT_US if b"." in microseconds else _WHOLE_LIMIT_US
    if np.all(np.abs(times) < limit):
        fraction, whole = np.modf(times)
        exact: Array = whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64)
        return exact
    return np.array([round(time * 1000) for time in msgspec.json.decode(microseconds, type=list[Decimal])], np.int64)
