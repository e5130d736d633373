"""What a profile in memory knows and its JSON export does not. Events are named by their `External id`."""

import re
from functools import cache
from math import prod
from typing import Any, TypedDict

from torchflops import markers
from torchflops.capture.dense import is_dense

_CUSTOM_OPERATOR = re.compile(r"(?!(aten|autograd|torch|profiler|prim|_?c10d\w*|inductor|fsdp)::)\w+::\w+$|triton_tem")
_NEVER_REWRITTEN = ("aten::", "autograd::", markers.PREFIX)
_TAKE_LISTS, _LONGEST_EXPORTED = ("aten::_foreach_", "aten::_fused_", "aten::cat", "aten::_amp_foreach"), 30


class Details(TypedDict):
    labels: list[tuple[int, str]]
    """As they were typed: the export rewrites backslashes and other letters."""
    devices: list[tuple[int, str]]
    """Where the tensors of each operator that may do arithmetic were."""
    lists: list[tuple[int, int]]
    """The elements in an operator's first list of tensors, where the export leaves that out for its length."""


def details_of(results: Any) -> Details:
    details, pending = Details(labels=[], devices=[], lists=[]), results.experimental_event_tree()
    may_compute = cache(lambda name: is_dense(name) or _CUSTOM_OPERATOR.match(name))
    while pending:
        node = pending.pop()
        pending += node.children
        name = node.name
        if may_compute(name) and node.tag.name == "TorchOp":
            tensors = [each for each in node.extra_fields.inputs if hasattr(each, "storage_data_ptr")]
            details["devices"] += [(node.correlation_id, _device_of(tensors))] if tensors else []
        elif name.startswith(_TAKE_LISTS) and node.tag.name == "TorchOp":
            first = next(iter(node.extra_fields.inputs), None)
            if isinstance(first, list) and len(first) > _LONGEST_EXPORTED and hasattr(first[0], "sizes"):
                details["lists"].append((node.correlation_id, sum(prod(each.sizes) for each in first)))
        elif not name.startswith(_NEVER_REWRITTEN) and node.tag.name == "TorchOp":
            details["labels"].append((node.correlation_id, name))
    return details


def _device_of(tensors: list[Any]) -> str:
    """A fake tensor claims a real device, but has no storage."""
    half = len(tensors) // 2
    if half > 1 and [each.sizes for each in tensors[:half]] == [each.sizes for each in tensors[half:]]:
        tensors = tensors[half:]  # under torch.func, the wrappers are listed before the tensors that they hold
    dense = [each for each in tensors if str(each.layout) == "torch.strided"]
    if any(each.storage_data_ptr is None and each.sizes and all(each.sizes) for each in dense):
        return "meta"
    operands = [tensors[0], *(each for each in tensors[1:2] if each.sizes != [0])]  # that is a result's placeholder
    if not all(all(each.sizes) for each in operands if each in dense):
        return "empty"
    return next((each.device.type for each in tensors if each.device.type != "cpu"), "cpu")
