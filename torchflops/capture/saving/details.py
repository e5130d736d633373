"""What a profile in memory knows and its JSON export does not. Events are named by their `External id`."""

import re
from functools import cache
from typing import Any, TypedDict

from torchflops.capture.dense import is_dense

_CUSTOM_OPERATOR = re.compile(r"(?!(aten|autograd|torch|profiler|prim|_?c10d\w*|inductor|fsdp)::)\w+::\w+$|triton_tem")


class Details(TypedDict):
    flops: list[tuple[int, int]]
    """torch's estimates."""
    labels: list[tuple[int, str]]
    """As they were typed: the export rewrites backslashes and other letters."""
    devices: list[tuple[int, str]]
    """Where the tensors of each operator that may do arithmetic were."""


def details_of(results: Any) -> Details:
    events = results.events()
    return Details(
        flops=[(event.correlation_id(), event.flops()) for event in events if event.flops()],
        labels=[
            (event.correlation_id(), event.name())
            for event in events
            if event.is_user_annotation() and event.device_type().name == "CPU"
        ],
        devices=_tensor_devices(results),
    )


def _tensor_devices(results: Any) -> list[tuple[int, str]]:
    devices, pending = [], results.experimental_event_tree()
    may_compute = cache(lambda name: is_dense(name) or _CUSTOM_OPERATOR.match(name))
    while pending:
        node = pending.pop()
        inputs = node.extra_fields.inputs if may_compute(node.name) and node.tag.name == "TorchOp" else ()
        if tensors := [each for each in inputs if hasattr(each, "storage_data_ptr")]:
            devices.append((node.correlation_id, _device_of(tensors)))
        pending += node.children
    return devices


def _device_of(tensors: list[Any]) -> str:
    """A fake tensor claims a real device, but has no storage."""
    if any(
        each.storage_data_ptr is None and str(each.layout) == "torch.strided" and each.sizes and all(each.sizes)
        for each in tensors
    ):
        return "meta"
    if not all(all(each.sizes) for each in tensors[:2]):
        return "empty"
    return next((each.device.type for each in tensors if each.device.type != "cpu"), "cpu")
