"""Fused recurrent layers: the products with their weights. The backward is twice the forward."""

from math import prod
from typing import Any

from torchflops.analysis.formulas.arguments import Tensor
from torchflops.analysis.formulas.registry import formula
from torchflops.analysis.formulas.work import Work

_GATES_BY_MODE = (1, 1, 4, 3)  # ReLU, tanh, LSTM, GRU


def _layers(
    x: Tensor, mode: int, hidden: int, projection: int = 0, layers: int = 1, both_ways: bool = False, passes: int = 1
) -> Work:
    directions, output = 2 if both_ways else 1, projection or hidden
    inputs = x.shape[-1] + (layers - 1) * directions * output
    weights = directions * (_GATES_BY_MODE[mode] * hidden * (inputs + layers * output) + layers * hidden * projection)
    return Work(2 * prod(x.shape[:-1]) * weights * passes)


@formula("matmul", "_cudnn_rnn")
def cudnn_forward(x: Tensor, *rest: Any) -> Work:
    mode, hidden, projection, layers = rest[5:9]
    return _layers(x, mode, hidden, projection, layers, rest[12])


@formula("matmul", "_cudnn_rnn_backward")
def cudnn_backward(x: Tensor, *rest: Any) -> Work:
    mode, hidden, projection, layers = rest[9:13]
    wants_weights = rest[20][3]
    return _layers(x, mode, hidden, projection, layers, rest[16], passes=1 + wants_weights)


@formula("matmul", "miopen_rnn")
def miopen_forward(x: Tensor, *rest: Any) -> Work:
    return _layers(x, rest[4], rest[5], layers=rest[6], both_ways=rest[10])


@formula("matmul", "miopen_rnn_backward")
def miopen_backward(x: Tensor, *rest: Any) -> Work:
    return _layers(x, rest[9], rest[10], layers=rest[11], both_ways=rest[15], passes=1 + rest[19][3])


@formula("matmul", "mkldnn_rnn_layer")
def onednn_forward(x: Tensor, *rest: Any) -> Work:
    """One layer in one direction."""
    return _layers(x, mode=rest[8], hidden=rest[9])


@formula("matmul", "mkldnn_rnn_layer_backward")
def onednn_backward(x: Tensor, *rest: Any) -> Work:
    return _layers(x, mode=rest[13], hidden=rest[14], passes=2)
