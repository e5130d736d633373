"""A trace as a Chrome timeline for Perfetto, with FLOPs, rate, unit and precision on each kernel."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from torchflops.analysis.formulas.registry import Formulas
from torchflops.analysis.join.launches import join
from torchflops.analysis.join.tables import Launches, Links
from torchflops.analysis.metrics.ledger import known_flops, tflops
from torchflops.columns import NONE, Array, Table, apply, mask_of
from torchflops.trace import Trace
from torchflops.trace.events import DEVICE_CATEGORIES, from_attributes
from torchflops.trace.metadata import Metadata

_KINETO_CATEGORIES = {
    "op": "cpu_op",
    "label": "user_annotation",
    "runtime": "cuda_runtime",
    "memcpy": "gpu_memcpy",
    "memset": "gpu_memset",
    "python": "python_function",
    "window": "Trace",
}
_JSON_ARGUMENTS = {
    "input_dims": "Input Dims",
    "input_types": "Input type",
    "input_values": "Concrete Inputs",
    "input_strides": "Input Strides",
    "grid": "grid",
    "block": "block",
}
_NUMBER_ARGUMENTS = {"forward_thread": "Fwd thread id", "device": "device", "stream": "stream", "bytes": "bytes"}
_OWN_ARGUMENTS = {"correlation": "correlation", "external_id": "External id", "sequence": "Sequence number"}
_REPEATING = ("category", "name", "thread", "tensor_device", "attributes", *_JSON_ARGUMENTS, *_NUMBER_ARGUMENTS)
_HOST = 1_000_000  # a process number that no GPU has
_EVENTS_AT_A_TIME = 16384


def timeline_chunks(trace: Trace, formulas: Formulas) -> Iterator[str]:
    events = trace.events
    base_ns = int(events.start_ns.min()) if len(events) else 0
    yield (
        _json(_header(trace.metadata, base_ns))[:-1]
        + ',"traceEvents":[\n'
        + ",\n".join(map(_json, _track_names(trace)))
    )
    joined = join(trace, formulas, None)
    results, arrows = _results(joined.launches, len(events)), _arrows(joined.attribution.rows, len(events))
    openings = apply(_opening, *events.select(*_REPEATING).columns.values())
    for first in range(0, len(events), _EVENTS_AT_A_TIME):
        piece = slice(first, first + _EVENTS_AT_A_TIME)
        numbers = [
            ["" if value == NONE else f',"{key}":{value}' for value in events.columns[name][piece].tolist()]
            for name, key in _OWN_ARGUMENTS.items()
        ]
        times = ((events.start_ns[piece] - base_ns) / 1000).tolist(), (events.duration_ns[piece] / 1000).tolist()
        lines = zip(
            openings[piece].tolist(),
            *numbers,
            results[piece],
            *times,
            arrows[piece].tolist(),
            events.correlation[piece].tolist(),
            strict=True,
        )
        yield "".join(
            f',\n{{{track},{opening}{a}{b}{c}{result}}},"ts":{start:.3f},"dur":{length:.3f}}}'
            + (
                f',\n{{{track},"ph":"{arrow}","bp":"e","cat":"ac2g","name":"launch","id":{number},"ts":{start:.3f}}}'
                if arrow
                else ""
            )
            for (track, opening), a, b, c, result, start, length, arrow, number in lines
        )
    yield "\n]}\n"


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _header(metadata: Metadata, base_ns: int) -> dict[str, Any]:
    return {"schemaVersion": 1, "displayTimeUnit": "ms", "baseTimeNanoseconds": base_ns, "torchflops": metadata}


def _track_names(trace: Trace) -> Iterator[dict[str, Any]]:
    for process, name in {
        _HOST: "host",
        **{gpu.index: f"GPU {gpu.index} {gpu.name}" for gpu in trace.metadata.gpus},
    }.items():
        yield {"ph": "M", "name": "process_name", "pid": process, "tid": 0, "args": {"name": name}}


def _opening(*values: Any) -> tuple[str, str]:
    """An event's track, and its text up to the end of the arguments that repeat."""
    event = dict(zip(_REPEATING, values, strict=True))
    on_device = event["category"] in (*DEVICE_CATEGORIES, "sample", "gpu_user_annotation")
    # Steps overlap labels without nesting in them, so they get a track of their own.
    thread = (
        event["stream"]
        if event["category"] in DEVICE_CATEGORIES
        else 0
        if event["category"] == "step"
        else event["thread"]
    )
    arguments = {key: msgspec.Raw(event[name]) for name, key in _JSON_ARGUMENTS.items() if event[name]}
    numbers = {key: event[name] for name, key in _NUMBER_ARGUMENTS.items() if event[name] != NONE}
    own = {"tensor_device": event["tensor_device"], "attributes": from_attributes(event["attributes"]) or None}
    category = _KINETO_CATEGORIES.get(event["category"], event["category"])
    text = _json({"ph": "X", "cat": category, "name": event["name"], "args": own | arguments | numbers})
    return f'"pid":{max(event["device"], 0) if on_device else _HOST},"tid":{max(thread, 0)}', text[1:-2]


def _results(launches: Launches, events: int) -> list[str]:
    described = launches.select("unit", "precision", "op").columns
    table = Table(**described, flops=known_flops(launches), flops_basis=launches.basis, tflops=tflops(launches))
    results = [""] * events
    for event, record in zip(launches.event.tolist(), table.records(), strict=True):
        results[event] = "," + _json(record)[1:-1]
    return results


def _arrows(links: Links, events: int) -> Array:
    """`s` on each launch and `f` on what it started."""
    launched = links[(links.host_call != NONE) & (links.host_call != links.event)]
    return np.select([mask_of(launched.host_call, events), mask_of(launched.event, events)], ["s", "f"], "")
