"""Turns a stock Kineto trace into ours."""

import zlib
from itertools import islice
from typing import IO, Any

import msgspec
import numpy as np

from torchflops import markers
from torchflops.columns import NONE, Array, Coded, apply, indices, narrowed
from torchflops.errors import ForeignFileError, TorchflopsError
from torchflops.parallel import map_buffers
from torchflops.readers.kineto.batches import batches
from torchflops.readers.kineto.decode import Arguments, Decoded, decode_batch
from torchflops.readers.opened import Opened
from torchflops.trace import Trace
from torchflops.trace.events import (
    DEVICE_CATEGORIES,
    IDENTIFIERS,
    INTEGER_COLUMNS,
    MAX_EVENTS,
    EventCategory,
    Events,
    event_table,
    from_attributes,
    to_attributes,
)
from torchflops.trace.metadata import STOCK_PROFILE, Gpu, Metadata, stored_metadata

_CATEGORIES: dict[str, EventCategory] = {
    "cpu_op": "op",
    "operator": "op",
    "user_annotation": "label",
    "cuda_runtime": "runtime",
    "cuda_driver": "runtime",
    **{f"{maker}_{level}": "runtime" for maker in ("xpu", "privateuse1") for level in ("runtime", "driver")},
    "runtime": "runtime",
    "kernel": "kernel",
    "gpu_memcpy": "memcpy",
    "memcpy": "memcpy",
    "gpu_memset": "memset",
    "memset": "memset",
    "python_function": "python",
    "trace": "window",
}
_BATCHES_MERGED = 32  # at a time, since each holds its own copy of the names and shapes
_JSON_COLUMNS = ("input_dims", "input_types", "input_values", "input_strides", "grid", "block")
_NUMBER_COLUMNS = ("forward_thread", "device", "stream", "bytes")
_ATTRIBUTES = Arguments.__struct_fields__[Arguments.__struct_fields__.index("registers") :]


def read(opened: Opened) -> Trace:
    return read_kineto(opened, opened.workers)


def read_kineto(file: IO[bytes] | Opened, workers: int = 1) -> Trace:
    tables, facts = list[Decoded](), dict[str, Any]()
    stream = map_buffers(decode_batch, batches(file), workers)
    while some := list(islice(stream, _BATCHES_MERGED)):
        tables.append(Decoded.concat([batch.events for batch in some]))
        facts.update(fact for batch in some for fact in batch.facts.items())
        if sum(map(len, tables)) > MAX_EVENTS:
            raise TorchflopsError(f"the trace is past the limit of {MAX_EVENTS:,} events")
    decoded = Decoded.concat(tables)
    tables.clear()
    try:
        events = _events(decoded, facts.get("base_ns", 0))
        metadata = _metadata(facts)
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise TorchflopsError(f"not a valid trace: {error}") from error
    if not events.category.isin(*_CATEGORIES.values(), "region").any():
        raise ForeignFileError("not a PyTorch profiler trace: traceEvents has no operator, launch or kernel")
    return Trace(events, metadata)


def _events(decoded: Decoded, base_ns: int) -> Events:
    identity = decoded.identity.map(lambda each: _identity(*each))
    arguments = decoded.arguments.map(msgspec.json.Decoder(Arguments).decode)
    category = identity.map(lambda each: each[0]).distinct()

    def numbers(name: str) -> Any:
        return _numbers(name, arguments.map(lambda each: _integer(getattr(each, name))))

    def compact_json(name: str) -> Coded[str | None]:
        raw = arguments.map(lambda each: str(getattr(each, name), "utf-8", "replace")).distinct()
        return raw.map(lambda text: None if text == "null" else msgspec.json.format(text, indent=-1))

    inputs = {name: compact_json(name) for name in _JSON_COLUMNS}
    if inputs["input_dims"].isin(None).all():
        inputs["input_dims"] = compact_json("input_dims_until_2021")
    attributes = arguments.map(_attributes)
    marked = indices(identity.test(lambda each: each[3]))
    merged = apply(
        lambda each, text: to_attributes(from_attributes(text) | each[3]), identity[marked], attributes[marked]
    )
    decoded.start_ns += base_ns
    return event_table(
        len(decoded),
        **decoded.select("start_ns", "duration_ns", "correlation", "external_id", "sequence").columns,
        **inputs,
        **{name: numbers(name) for name in _NUMBER_COLUMNS},
        category=category,
        tensor_device=arguments.map(lambda each: each.tensor_device).distinct(),
        name=identity.map(lambda each: each[1]).distinct(),
        thread=_numbers("thread", identity.map(lambda each: NONE if each[0] in DEVICE_CATEGORIES else each[2])),
        attributes=attributes.replace(marked, merged).distinct(),
    )


def _numbers(name: str, column: Coded[int]) -> Array:
    values = np.array(column.values, INTEGER_COLUMNS[name])
    return (narrowed(values) if name in IDENTIFIERS else values)[column.codes]


def _identity(category: str | None, name: str | None, thread: int | str | None) -> tuple[str, str, int, dict[str, Any]]:
    category, name = (category or "other").lower(), name or ""
    if isinstance(thread, str):
        thread = int(thread) if thread.isdecimal() else zlib.crc32(thread.encode())
    category = "memory" if name == "[memory]" else _CATEGORIES.get(category, category)
    marker = markers.decode(name) if category in ("op", "label") else None
    if category == "gpu_user_annotation" and (echo := markers.decode(name)):
        name = echo[1]
    category, name, attributes = marker or (category, name, {})
    return category, name, NONE if thread is None else thread % 2**63, attributes


def _attributes(arguments: Arguments) -> str | None:
    values = msgspec.structs.astuple(arguments)[-len(_ATTRIBUTES) :]
    if values.count(None) == len(values):
        return to_attributes(arguments.attributes or {})
    return to_attributes({name: value for name, value in zip(_ATTRIBUTES, values, strict=True) if value is not None})


def _integer(value: Any) -> int:
    """ROCm writes some sizes as text and some streams as addresses."""
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**63 else NONE


def _metadata(facts: dict[str, Any]) -> Metadata:
    if "torchflops" in facts:
        return stored_metadata(msgspec.convert(facts["torchflops"], dict))
    distributed = facts.get("distributed") or {}
    gpus = [
        {
            "index": each.get("id", index),
            "name": each.get("name") or "",
            "compute_capability": f"{each['computeMajor']}.{each.get('computeMinor')}"
            if "computeMajor" in each
            else None,
            "sm_count": each.get("numSms"),
            "memory_bytes": each.get("totalGlobalMem"),
        }
        for index, each in enumerate(facts.get("devices") or [])
    ]
    return Metadata(
        source="kineto",
        observed=STOCK_PROFILE,
        host=msgspec.convert(facts.get("host_name"), str | None),
        rank=msgspec.convert(distributed.get("rank"), int | None, strict=False),
        world_size=msgspec.convert(distributed.get("world_size"), int | None, strict=False),
        versions={name.removesuffix("_version"): str(facts[name]) for name in facts if name.endswith("_version")},
        gpus=msgspec.convert(gpus, list[Gpu], strict=False),
    )
