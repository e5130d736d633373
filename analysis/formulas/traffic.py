"""The least bytes that a memory-bound operator moves: each input read once and the output written once."""

from math import prod
from typing import Any

from torchflops.analysis.formulas.arguments import tensors_in


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_UNARY = _names(
    "abs clamp clamp_max clamp_min cos elu erf exp gelu hardsigmoid hardswish hardtanh leaky_relu log log1p mish neg "
    "reciprocal relu rsqrt sigmoid silu sin softplus sqrt tanh threshold tril triu cumsum bitwise_not nan_to_num "
    "_softmax _log_softmax native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm miopen_batch_norm "
    "_fused_rms_norm native_dropout"
)
_BINARY = _names(
    "add sub mul div pow maximum minimum rsub remainder masked_fill bitwise_and bitwise_or gelu_backward silu_backward "
    "sigmoid_backward tanh_backward threshold_backward hardswish_backward hardtanh_backward leaky_relu_backward "
    "_softmax_backward_data _log_softmax_backward_data native_layer_norm_backward native_group_norm_backward "
    "native_batch_norm_backward cudnn_batch_norm_backward _fused_rms_norm_backward native_dropout_backward"
)
_COMPARISONS = _names("eq ne lt le gt ge")
_TERNARY = _names("addcmul addcdiv lerp where")
_ONE_PASS = _names(
    "fill zero uniform normal bernoulli sum mean amax amin argmax argmin max min all any prod var std var_mean "
    "linalg_vector_norm"
)


def memory_traffic(name: str, arguments: list[Any]) -> int | None:
    """None where the shapes do not tell, as for gathers and for lists of tensors, whose type is not recorded."""
    tensors = tensors_in(arguments)
    base = name.removeprefix("aten::").removesuffix("_")
    if not tensors or not all(tensor.itemsize for tensor in tensors):
        return None
    if name.startswith(("triton_poi", "triton_red", "triton_per")) or base == "copy":
        return sum(tensor.nbytes for tensor in tensors)
    if base in _ONE_PASS:
        return tensors[0].nbytes
    arity = 1 if base in _UNARY else 2 if base in _BINARY or base in _COMPARISONS else 3 if base in _TERNARY else 0
    if not (inputs := tensors_in(arguments[:arity])):
        return None
    rank = max(len(tensor.shape) for tensor in inputs)
    outputs = prod(map(max, zip(*((1,) * (rank - len(t.shape)) + t.shape for t in inputs), strict=True)))
    itemsize = max((tensor.itemsize for tensor in inputs if tensor.shape), default=inputs[0].itemsize)
    return sum(tensor.nbytes for tensor in inputs) + outputs * (1 if base in _COMPARISONS else itemsize)
