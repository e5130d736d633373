"""Convolutions. Every tap counts, padded ones too; a transposed convolution counts over its input positions."""

from math import prod
from typing import Any

from torchflops.analysis.formulas.arguments import Tensor
from torchflops.analysis.formulas.registry import formula
from torchflops.analysis.formulas.work import Work, shape_text


def convolution_work(positions: int, weight: Tensor, image: Tensor, passes: int = 1) -> Work:
    """At each position of each sample, every weight is used once."""
    traffic = image.nbytes + weight.nbytes + positions * weight.shape[0] * weight.itemsize
    return Work(
        flops=2 * positions * weight.numel * weight.real_multiplies * passes,
        bytes=traffic * passes,
        shape=shape_text(image.shape, weight.shape),
        dtype=weight.dtype,
        two_gradients=passes == 2,
    )


def positions_of(image: Tensor) -> int:
    return image.shape[0] * prod(image.shape[2:])


def _forward(image: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> Work:
    def along(values: Any, axis: int) -> int:
        return int(values[axis if len(list(values)) > 1 else 0])

    outputs = [
        (size + 2 * along(padding, axis) - along(dilation, axis) * (taps - 1) - 1) // along(stride, axis) + 1
        for axis, (size, taps) in enumerate(zip(image.shape[2:], weight.shape[2:], strict=True))
    ]
    return convolution_work(image.shape[0] * prod(max(size, 0) for size in outputs), weight, image)


@formula("convolution", "convolution", "_convolution")
def convolution(
    x: Tensor, weight: Tensor, _: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, *__: Any
) -> Work:
    return transposed_convolution(x, weight) if transposed else _forward(x, weight, stride, padding, dilation)


@formula("convolution", "cudnn_convolution_transpose", "miopen_convolution_transpose")
@formula("convolution", "mkldnn::_convolution_transpose_pointwise")
def transposed_convolution(x: Tensor, weight: Tensor, *_: Any) -> Work:
    return convolution_work(positions_of(x), weight, x)._replace(bytes=None)


@formula("convolution", "cudnn_convolution", "miopen_convolution", "mkldnn_convolution")
@formula("convolution", "mkldnn::_convolution_pointwise")
def library_convolution(x: Tensor, *rest: Any) -> Work:
    """The weight, perhaps between other tensors, and then padding, stride and dilation."""
    first_list = next(i for i, each in enumerate(rest) if each is not None and not isinstance(each, Tensor))
    padding, stride, dilation = rest[first_list : first_list + 3]
    return _forward(x, rest[max(first_list - 2, 0)], stride, padding, dilation)


@formula("convolution", "mkldnn::_convolution_pointwise_")
def in_place_convolution(_: Tensor, x: Tensor, *rest: Any) -> Work:
    return library_convolution(x, *rest)


@formula("convolution", "cudnn_convolution_relu", "cudnn_convolution_add_relu")
@formula("convolution", "miopen_convolution_relu", "miopen_convolution_add_relu")
def convolution_with_activation(x: Tensor, weight: Tensor, *rest: Any) -> Work:
    return _forward(x, weight, *rest[-4:-1])


@formula("convolution", "convolution_backward")
def convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Work:
    transposed, wanted = rest[4], rest[7]
    return convolution_work(positions_of(x if transposed else gradient), weight, x, passes=wanted[0] + wanted[1])


@formula("convolution", "cudnn_convolution_backward_input")
def input_gradient_before_1_11(_: Any, gradient: Tensor, weight: Tensor, *__: Any) -> Work:
    return convolution_work(positions_of(gradient), weight, gradient)._replace(bytes=None)


@formula("convolution", "cudnn_convolution_backward_weight")
def weight_gradient_before_1_11(weight_shape: Any, gradient: Tensor, x: Tensor, *_: Any) -> Work:
    return convolution_work(positions_of(gradient), Tensor(tuple(weight_shape), x.dtype), x)
