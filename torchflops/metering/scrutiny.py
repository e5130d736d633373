"""Finds out where a product came from, in the steps whose count may be reused."""

import sys
from types import FrameType

import torch
from torch._C import _current_graph_task_id
from torch.nn import Module, Parameter

from torchflops.metering.calls import Call
from torchflops.metering.log import Log, next_node

_LINEAR_LAYERS = ("torch.nn.modules.linear", "transformers.pytorch_utils")
_OTHER_LAYERS = ("torch.nn.modules.conv", "torch.nn.modules.activation", "torch.nn.functional")


def scrutinise(log: Log, call: Call, in_compiled_call: bool, in_compiled_graph: bool) -> None:
    """For the log's last product. It is explained if its sizes follow from the segments and the notes."""
    assert log.scrutiny
    caller, position, notes = programs_frame(), len(log.products) - 1, log.notes[-1]
    home = caller.f_globals.get("__name__") if caller else None
    if caller and "extern_kernels" in caller.f_globals:
        is_explained = in_compiled_graph
    elif in_compiled_call or log.segments[-1].kind in ("between", "updated"):
        is_explained = False
    elif caller and home in (*_LINEAR_LAYERS, *_OTHER_LAYERS):
        layer = caller.f_locals.get("self")
        weight = layer._parameters.get("weight") if isinstance(layer, Module) else None
        size = weight.numel() if type(weight) is Parameter else 0
        is_explained = layer is None or bool(notes and notes[-1][0] == id(layer) + size)
        if is_explained and home in _LINEAR_LAYERS:
            # Not so under vmap, or with a weight that is computed.
            inputs, features = notes[-1][1], getattr(layer, "in_features", None) or getattr(layer, "nx", 0)
            is_explained = isinstance(inputs, int) and call.work.flops * features == 2 * inputs * size > 0
        elif is_explained:
            is_explained = torch._C._functorch.maybe_current_level() is None
        if is_explained and home in _LINEAR_LAYERS:
            log.scrutiny.layers[position] = len(log.notes) - 1, len(notes) - 1
            if torch.is_grad_enabled():
                log.scrutiny.nodes[next_node() - 1, call.work.flops] = log.scrutiny.layers[position]
    elif is_explained := home in (None, "torch.autograd.graph") and _current_graph_task_id() != -1:
        node = torch._C._current_autograd_node()
        if node and (place := log.scrutiny.nodes.get((node._sequence_nr(), call.work.flops))):
            log.scrutiny.layers[position] = place
    if not is_explained:
        log.scrutiny.unexplained.add(position)


def programs_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith("torchflops."):
        frame = frame.f_back
    return frame
