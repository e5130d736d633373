"""The least bytes that a memory-bound operator moves: each input read once and the output written once."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

from torchflops.analysis.formulas.arguments import NotRecordedError, Tensor, tensors_in

Traffic = Callable[..., int]
"""Takes the operator's own arguments, in order."""
_BY_NAME: dict[str, Traffic] = {}
_INDEX_BYTES = 8


def memory_traffic(name: str, arguments: list[Any]) -> int | None:
    """None where the shapes do not tell, as for lists of tensors, whose type is not recorded."""
    tensors = tensors_in(arguments)
    if not tensors or not all(tensor.itemsize for tensor in tensors):
        return None
    traffic = _BY_NAME.get(name.removeprefix("aten::").removesuffix("_"))
    traffic = traffic or next((each for pattern, each in _BY_PATTERN if pattern.match(name)), None)
    try:
        return traffic(*arguments) if traffic else None
    except (ArithmeticError, AttributeError, LookupError, NotRecordedError, TypeError, ValueError):
        return None


def _moves(names: str) -> Callable[[Traffic], Traffic]:
    def register(traffic: Traffic) -> Traffic:
        _BY_NAME.update(dict.fromkeys(names.split(), traffic))
        return traffic

    return register


def _elementwise(arity: int, result_bytes: int | None = None) -> Traffic:
    def traffic(*arguments: Any) -> int:
        inputs = tensors_in(list(arguments[:arity]))
        rank = max(len(tensor.shape) for tensor in inputs)
        outputs = prod(map(max, zip(*((1,) * (rank - len(t.shape)) + t.shape for t in inputs), strict=True)))
        itemsize = max((tensor.itemsize for tensor in inputs if tensor.shape), default=inputs[0].itemsize)
        return sum(tensor.nbytes for tensor in inputs) + outputs * (result_bytes or itemsize)

    return traffic


_moves(
    "abs acos asin atan ceil celu clamp clamp_max clamp_min cos cosh elu erf erfc erfinv exp exp2 expm1 floor gelu "
    "hardsigmoid hardswish hardtanh leaky_relu log log10 log1p log2 logit mish neg reciprocal relu round rsqrt sgn "
    "sigmoid sign silu sin sinh softplus sqrt tan tanh threshold trunc tril triu cumsum cumprod flip roll bitwise_not "
    "nan_to_num log_sigmoid_forward _prelu_kernel _softmax _log_softmax native_layer_norm native_group_norm "
    "native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm batch_norm_elemt _fused_rms_norm "
    "native_dropout _weight_norm_interface sort"
)(_elementwise(1))
_moves(
    "add sub mul div pow maximum minimum rsub remainder fmod floor_divide atan2 xlogy logaddexp masked_fill "
    "bitwise_and bitwise_or bitwise_xor __lshift__ __rshift__ mse_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "gelu_backward silu_backward sigmoid_backward tanh_backward threshold_backward hardswish_backward mish_backward "
    "hardtanh_backward hardsigmoid_backward leaky_relu_backward softplus_backward log_sigmoid_backward "
    "_softmax_backward_data _log_softmax_backward_data native_layer_norm_backward native_group_norm_backward "
    "native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward batch_norm_backward_elemt "
    "_fused_rms_norm_backward native_dropout_backward"
)(_elementwise(2))
_moves("addcmul addcdiv lerp where mse_loss_backward smooth_l1_loss_backward binary_cross_entropy_backward")(
    _elementwise(3)
)
_moves("elu_backward")(_elementwise(6))
_moves("isnan isinf isneginf isposinf signbit logical_not")(_elementwise(1, result_bytes=1))
_moves("eq ne lt le gt ge logical_and logical_or logical_xor")(_elementwise(2, result_bytes=1))


@_moves(
    "fill zero uniform normal bernoulli random exponential sum nansum mean amax amin aminmax argmax argmin max min all "
    "any prod var std var_mean std_mean norm linalg_vector_norm topk nonzero batch_norm_stats _adaptive_avg_pool2d "
    "adaptive_max_pool2d"
)
def _one_pass(tensor: Tensor, *_: Any) -> int:
    return tensor.nbytes


@_moves("copy")
def _each_once(*arguments: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(list(arguments)))


@_moves("_chunk_cat")
def _into_the_last(*arguments: Any) -> int:
    return 2 * tensors_in(list(arguments))[-1].nbytes


@_moves("split_with_sizes_copy")
def _out_of_the_first(tensor: Tensor, *_: Any) -> int:
    return 2 * tensor.nbytes


@_moves("gather")
def _gather(source: Tensor, _: Any, index: Tensor, *__: Any) -> int:
    return index.nbytes + index.numel * source.itemsize + min(index.numel * source.itemsize, source.nbytes)


@_moves("index_select")
def _index_select(source: Tensor, dimension: Any, index: Tensor, *_: Any) -> int:
    selected = source.nbytes // source.shape[dimension if isinstance(dimension, int) else 0] * index.numel
    return index.nbytes + selected + min(selected, source.nbytes)


@_moves("scatter scatter_add scatter_reduce index_add index_copy")
def _scatter(target: Tensor, _: Any, index: Tensor, values: Any, *__: Any) -> int:
    written = values.nbytes if isinstance(values, Tensor) else index.numel * target.itemsize
    return index.nbytes + written + min(written, target.nbytes)


@_moves("_index_put_impl")
def _index_put(target: Tensor, _: Any, values: Tensor, *__: Any) -> int:
    return values.nbytes + min(values.nbytes, target.nbytes)


@_moves("embedding_dense_backward")
def _embedding_gradient(gradient: Tensor, index: Tensor, rows: Any, *_: Any) -> int:
    touched = min(rows, index.numel) if isinstance(rows, int) else index.numel
    return gradient.nbytes + index.nbytes + touched * gradient.shape[-1] * gradient.itemsize


@_moves("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def _one_class_a_row(*arguments: Any) -> int:
    """The gradient's zeros are another operator's."""
    labels = next(tensor for tensor in tensors_in(list(arguments)) if tensor.dtype == "int64")
    return labels.nbytes + labels.numel * int(arguments[0].itemsize)


def _pooled(image: Tensor, window: list[int], stride: list[int]) -> int:
    return image.numel // prod(((stride or window) * 2)[:2])


@_moves("max_pool2d_with_indices")
def _max_pool(image: Tensor, window: list[int], stride: list[int], *_: Any) -> int:
    return image.nbytes + _pooled(image, window, stride) * (image.itemsize + _INDEX_BYTES)


@_moves("avg_pool2d")
def _average_pool(image: Tensor, window: list[int], stride: list[int], *_: Any) -> int:
    return image.nbytes + _pooled(image, window, stride) * image.itemsize


_moves("max_pool2d_with_indices_backward avg_pool2d_backward _adaptive_avg_pool2d_backward")(_each_once)


@_moves("upsample_nearest2d upsample_bilinear2d upsample_bicubic2d upsample_nearest3d upsample_trilinear3d")
def _upsample(image: Tensor, size: list[int], *_: Any) -> int:
    return image.nbytes + prod(image.shape[:2]) * prod(size) * image.itemsize


@_moves("upsample_nearest2d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward")
def _upsample_gradient(gradient: Tensor, _: Any, shape: list[int], *__: Any) -> int:
    return gradient.nbytes + prod(shape) * gradient.itemsize


def _two_in_place(*arguments: Any) -> int:
    return 2 * sum(tensor.nbytes for tensor in [each for each in tensors_in(list(arguments)) if each.shape[1:]][:2])


# Inductor and the serving engines pass each result as an argument.
_BY_PATTERN: list[tuple[re.Pattern[str], Traffic]] = [
    (re.compile(r"triton_(poi|red|per|for|mix)"), _each_once),
    (
        re.compile(r"(_C|sgl_kernel)::(\w*fused_add_rms_?norm$|rotary_emb|apply_rope)|\w+::reshape_and_cache"),
        _two_in_place,
    ),
    (re.compile(r"(_C|sgl_kernel)::\w*(rms_?norm|_and_mul|fp8_quant|int8_quant|quant_fp8)"), _each_once),
]


def elements_in_list(arguments: list[Any], attributes: dict[str, Any]) -> int | None:
    """Of an operator whose first argument is a list of tensors. The profiler leaves out one of more than 30."""
    if not (arguments and isinstance(listed := arguments[0], list)):
        return None
    return sum(tensor.numel for tensor in tensors_in(listed)) or attributes.get("list_elements")
