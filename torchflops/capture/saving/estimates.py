"""The FLOP estimates that torch.profiler's `with_flops` gives, worked out from the recorded shapes.

A recording leaves that option off. It reads the sizes of the tensors that torch.compile and torch.export trace with,
which fixes their dynamic dimensions.
"""

from math import prod
from typing import Any

import msgspec
import numpy as np

from torchflops.columns import NONE, apply, indices
from torchflops.trace.events import Events

_FIRST_MATRIX = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}
_ESTIMATED = (*_FIRST_MATRIX, "aten::add", "aten::mul", "aten::conv2d")


def with_estimates(events: Events) -> Events:
    rows = indices(events.category.isin("op") & events.name.isin(*_ESTIMATED))
    estimates = np.full(len(events), NONE)
    found = apply(_estimate, events.name[rows], events.input_dims[rows], events.input_values[rows])
    estimates[rows] = found.array(np.int64)
    return events.assign(profiler_flops=estimates)


def _estimate(name: str, dims: str | None, values: str | None) -> int:
    try:
        shapes = msgspec.json.decode(dims or "")
        if name in _FIRST_MATRIX:
            left, right = shapes[_FIRST_MATRIX[name] :][:2]
            flops = 2 * prod(left) * right[-1]
        else:
            flops = (
                _convolution(shapes, msgspec.json.decode(values or "")) if name == "aten::conv2d" else prod(shapes[0])
            )
        return flops if 0 < flops < 2**63 else NONE
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return NONE


def _convolution(shapes: Any, values: list[str]) -> int:
    (batch, channels, *image), (filters, _, *kernel) = shapes[:2]
    *geometry, groups = map(msgspec.json.decode, values[3:7])
    positions = (
        (size + 2 * padding - dilation * (width - 1) - 1) // stride + 1
        for size, width, stride, padding, dilation in zip(image, kernel, *geometry, strict=True)
    )
    return 2 * batch * prod(positions) * prod(kernel) * channels * filters // groups
