"""A cheap description of a step's work, by which steps outside the window are compared with those inside."""

import gc
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn, strided

_MOST_OBJECTS, _MOST_ITEMS, _LONG = 32, 8, 1000
_NO_INPUTS = (type, nn.Module)
_PLAIN = frozenset((str, int, float, bool, type(None), ModuleType, FunctionType, BuiltinFunctionType, MethodType))


class Workload:
    """Steps of one `kind` differ only in how much they were given, which `load` measures."""

    def __init__(self) -> None:
        self.kind = self.load = 0

    def take(self) -> tuple[int, int]:
        taken, self.kind, self.load = (self.kind, self.load), 0, 0
        return taken

    def join(self, earlier: tuple[int, int]) -> None:
        self.kind, self.load = self.kind + earlier[0], self.load + earlier[1]

    def add_call(self, callee: object, inputs: list[object]) -> None:
        """For a call that no module made. A second axis of length 1 tells decoding from prefill."""
        form = None
        with torch._C.DisableTorchFunction():
            for tensor in first_tensors(inputs):
                if tensor.layout is strided and not tensor.is_nested and type(size := tensor.nbytes) is int:
                    self.load += size
                    form = form or (tensor.dtype, tensor.ndim, torch._C._is_tracing() or tensor.shape[1:2] == (1,))
        self.kind += hash((callee, form, torch.is_grad_enabled()))

    def add_input(self, value: object) -> None:
        """For every module call, so it must be quick. A backward pass triples the work."""
        if type(value) is Tensor and value.layout is strided and type(size := value.nbytes) is int:
            self.load += 3 * size if value.requires_grad else size


def first_tensors(inputs: list[object]) -> list[Tensor]:
    """The first few, in containers and in objects such as a KV cache. None of the program's code runs."""
    found: list[Tensor] = []
    pending: list[Any] = _promising(inputs)
    for seen, value in enumerate(pending):
        if issubclass(kind := type(value), Tensor):
            found.append(value)
        elif seen < _MOST_OBJECTS and not (kind in (list, tuple, dict, set) and len(value) > _LONG):
            pending += _promising(gc.get_referents(value))[:_MOST_ITEMS]
    return found


def _promising(values: list[object]) -> list[object]:
    return [each for each in values if type(each) not in _PLAIN and not issubclass(type(each), _NO_INPUTS)]
