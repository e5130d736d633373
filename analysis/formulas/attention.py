"""Fused attention. Only unmasked query-key pairs count, and the backward is 2.5 times the forward."""

from functools import partial
from math import prod
from typing import Any

from torchflops.analysis.formulas.arguments import Tensor
from torchflops.analysis.formulas.registry import Call, Formula, add
from torchflops.analysis.formulas.work import Work, shape_text

_FLASH_VARLEN = "starts _ max_q max_k"
# Operator: where its heads are, where its causal mask aligns, and its arguments in order.
# `data` is a tensor whose values decide what is masked, and `starts` cuts a ragged batch into sequences.
_OPERATORS = {
    "_scaled_dot_product_flash_attention_for_cpu": ("bhsd", "top", "q k v _ causal data"),
    "_scaled_dot_product_flash_attention_for_cpu_backward": ("bhsd", "top", "_ q k v _ _ _ causal data"),
    "_scaled_dot_product_fused_attention_overrideable": ("bhsd", "top", "q k v data _ causal"),
    "_cudnn_attention_forward": ("bhsd", "top", f"q k v data {_FLASH_VARLEN} _ _ causal"),
    "_cudnn_attention_backward": ("bhsd", "top", f"_ q k v _ _ _ _ data {_FLASH_VARLEN} _ causal"),
    "_efficient_attention_forward": ("bshd", "top", f"q k v data {_FLASH_VARLEN} _ mask_type _ _ data window"),
    "_efficient_attention_backward": ("bshd", "top", f"_ q k v data _ {_FLASH_VARLEN} _ _ _ _ mask_type _ _ _ window"),
    "_flash_attention_forward": ("bshd", "bottom", f"q k v {_FLASH_VARLEN} _ causal _ _ left right data _ data"),
    "_flash_attention_forward_no_dropout_inplace": (
        "bshd",
        "bottom",
        f"_ q k v {_FLASH_VARLEN} _ causal _ _ left right data _ data",
    ),
    "_flash_attention_backward": ("bshd", "bottom", f"_ q k v _ _ {_FLASH_VARLEN} _ causal _ _ _ left right"),
    "flash_attn::_flash_attn_forward": ("bshd", "bottom", "q k v _ _ causal left right"),
    "flash_attn::_flash_attn_backward": ("bshd", "bottom", "_ q k v _ _ _ _ _ _ _ causal left right"),
    "flash_attn::_flash_attn_varlen_forward": ("bshd", "bottom", f"q k v {_FLASH_VARLEN} _ _ causal left right"),
    "flash_attn::_flash_attn_varlen_backward": (
        "bshd",
        "bottom",
        f"_ q k v _ _ _ _ _ {_FLASH_VARLEN} _ _ causal left right",
    ),
    "flash_attn_3::fwd": (
        "bshd",
        "bottom",
        "q k v data _ _ _ starts _ _ data data max_q max_k pages _ data _ _ _ _ _ _ _ causal left right",
    ),
    "flash_attn_3::bwd": ("bshd", "bottom", "_ q k v _ _ _ _ _ starts _ data data max_q max_k _ causal left right"),
}
# In older torch these call cuDNN themselves; in newer, the operators above run inside them.
_OUTER_OPERATORS = {
    "_scaled_dot_product_cudnn_attention": ("bhsd", "top", "q k v data _ _ causal"),
    "_scaled_dot_product_cudnn_attention_backward": ("bhsd", "top", f"_ q k v _ _ _ _ data {_FLASH_VARLEN} _ causal"),
}


def attended_pairs(queries: int, keys: int, diagonal: int, left: int | None, right: int | None) -> int:
    """Query i sees the keys from i + diagonal - left to i + diagonal + right; None is no limit."""

    def clipped_sum(last: int) -> int:  # the sum of min(t, keys) for t from 0 to last
        ramp = max(0, min(last, keys))
        return ramp * (ramp + 1) // 2 + max(0, last - keys) * keys

    def up_to(offset: int) -> int:
        return clipped_sum(queries + offset) - clipped_sum(offset)

    seen = queries * keys if right is None else up_to(diagonal + right)
    return seen if left is None else seen - up_to(diagonal - left - 1)


def attention_work(pairs: int, head_sizes: int, *, backward: bool, exact: bool) -> Work:
    """`pairs` is over all batches and heads, and `head_sizes` is the query's plus the value's."""
    multiply_adds = pairs * head_sizes
    return Work(
        flops=multiply_adds * (5 if backward else 2),
        basis="exact" if exact else "upper_bound",
        recomputed_flops=multiply_adds if backward else 0,
        category="attention",
    )


def _count(layout: str, alignment: str, names: list[str], call: Call) -> Work:
    arguments = call.arguments
    if call.name == "aten::_flash_attention_forward" and len(arguments) == 18:
        arguments = arguments[:10] + arguments[13:]  # the fp8 overload adds three scales
    given: dict[str, Any] = {name: value for name, value in zip(names, arguments, strict=False) if value is not None}
    q: Tensor = given["q"]
    k: Tensor = given["k"]
    v: Tensor = given["v"]
    length_axis, head_axis = (-2, -3) if layout == "bhsd" and len(q.shape) == 4 else (-3, -2)
    queries, keys, sequences = q.shape[length_axis], k.shape[length_axis], prod(q.shape[:-3])
    if "pages" in given:
        keys *= given["pages"].shape[1]
    all_queries = sequences * queries
    if ragged := "starts" in given:
        queries, keys, sequences = given["max_q"], given.get("max_k", keys), given["starts"].numel - 1

    left, right = (None if given.get(side, -1) < 0 else given[side] for side in ("left", "right"))
    if given.get("window", 0) > 0:
        left = given["window"] - 1
    if given.get("causal") or given.get("mask_type"):
        right = 0
    from_bottom = alignment == "bottom" or given.get("mask_type") == 2
    pairs = sequences * attended_pairs(queries, keys, keys - queries if from_bottom else 0, left, right)

    backward = names[0] == "_" and "forward" not in call.name
    exact = not (ragged or "data" in given or "pages" in given)
    pairs = min(pairs, all_queries * keys) * q.shape[head_axis]
    return attention_work(pairs, q.shape[-1] + v.shape[-1], backward=backward, exact=exact)._replace(
        bytes=(2 * q.nbytes + k.nbytes + v.nbytes) * (2 if backward else 1) if exact else None,
        shape=shape_text((sequences, q.shape[head_axis], queries, q.shape[-1]), (k.shape[head_axis], keys))
        + " causal" * (right == 0)
        + " backward" * backward,
        dtype=q.dtype,
    )


for _name, (_layout, _alignment, _names) in (_OPERATORS | _OUTER_OPERATORS).items():
    add(Formula(partial(_count, _layout, _alignment, _names.split()), "attention", _name in _OUTER_OPERATORS), _name)
