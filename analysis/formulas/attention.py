"""Fused attention. Only unmasked query-key pairs count, and the backward is 2.5 times the forward."""

from collections import Counter
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from torchflops.analysis.formulas.arguments import NOT_RECORDED, Tensor
from torchflops.analysis.formulas.registry import Call, Formula, add
from torchflops.analysis.formulas.work import Basis, Work, shape_text

_VARLEN = "starts key_starts max_q max_k"
_FLASH = f"q k v {_VARLEN} _ causal _ _ left right used_keys _ pages"
FLASH_3 = "q k v new_keys _ q_v _ starts key_starts new_starts used_queries used_keys max_q max_k pages _ padding"
# Operator: where its heads are, where its causal mask aligns, and its arguments in order.
# `starts` cut a ragged batch into sequences, of which `used` says how much is filled and `padding` how much is skipped.
_OPERATORS = {
    "_scaled_dot_product_flash_attention_for_cpu": ("bhsd", "top", "q k v _ causal mask"),
    "_scaled_dot_product_flash_attention_for_cpu_backward": ("bhsd", "top", "_ q k v _ _ _ causal mask"),
    "_scaled_dot_product_fused_attention_overrideable": ("bhsd", "top", "q k v mask _ causal"),
    "_cudnn_attention_forward": ("bhsd", "top", f"q k v mask {_VARLEN} _ _ causal"),
    "_cudnn_attention_backward": ("bhsd", "top", f"_ q k v _ _ _ _ mask {_VARLEN} _ causal"),
    "_efficient_attention_forward": ("bshd", "top", f"q k v mask {_VARLEN} _ mask_type _ _ used_keys window"),
    "_efficient_attention_backward": ("bshd", "top", f"_ q k v mask _ {_VARLEN} _ _ _ _ mask_type _ _ _ window"),
    "_flash_attention_forward": ("bshd", "bottom", _FLASH),
    "_flash_attention_forward_no_dropout_inplace": ("bshd", "bottom", f"_ {_FLASH}"),
    "_flash_attention_backward": ("bshd", "bottom", f"_ q k v _ _ {_VARLEN} _ causal _ _ _ left right"),
    "flash_attn::_flash_attn_forward": ("bshd", "bottom", "q k v _ _ causal left right"),
    "flash_attn::_flash_attn_backward": ("bshd", "bottom", "_ q k v _ _ _ _ _ _ _ causal left right"),
    "flash_attn::_flash_attn_varlen_forward": (
        "bshd",
        "bottom",
        f"q k v {_VARLEN} _ _ causal left right _ _ _ pages padding used_keys",
    ),
    "flash_attn::_flash_attn_varlen_backward": ("bshd", "bottom", f"_ q k v _ _ _ _ _ {_VARLEN} _ _ causal left right"),
    "flash_attn_3::fwd": ("bshd", "bottom", f"{FLASH_3} _ _ _ _ _ _ _ causal left right chunk"),
    "flash_attn_3::bwd": (
        "bshd",
        "bottom",
        "_ q k v _ _ _ _ _ starts key_starts used_queries used_keys max_q max_k _ causal left right",
    ),
}
# In older torch these call cuDNN themselves; in newer, the operators above run inside them.
_OUTER_OPERATORS = {
    "_scaled_dot_product_cudnn_attention": ("bhsd", "top", "q k v mask _ _ causal"),
    "_scaled_dot_product_cudnn_attention_backward": ("bhsd", "top", f"_ q k v _ _ _ _ mask {_VARLEN} _ causal"),
}
_LENGTHS = ("starts", "key_starts", "new_starts", "used_queries", "used_keys", "padding")
_MOST_DECODED = 8  # heads that share keys may be laid out as queries
_LONGEST_CHUNKED = 2**26


def attended_pairs(queries: int, keys: int, diagonal: int, left: int | None, right: int | None, chunk: int = 0) -> int:
    """Query i sees the keys from i + diagonal - left to i + diagonal + right, within its chunk; None is no limit."""
    if chunk > 0:
        if queries > _LONGEST_CHUNKED:
            raise ValueError("too many queries")
        own = np.arange(queries) + diagonal
        first = np.maximum(own // chunk * chunk, 0 if left is None else (own - left).clip(0))
        end = np.minimum((own // chunk + 1) * chunk, keys if right is None else (own + right + 1).clip(max=keys))
        return int((end - first).clip(0).sum())

    def clipped_sum(last: int) -> int:  # the sum of min(t, keys) for t from 0 to last
        ramp = max(0, min(last, keys))
        return ramp * (ramp + 1) // 2 + max(0, last - keys) * keys

    def up_to(offset: int) -> int:
        return clipped_sum(queries + offset) - clipped_sum(offset)

    seen = queries * keys if right is None else up_to(diagonal + right)
    return seen if left is None else seen - up_to(diagonal - left - 1)


def attention_work(pairs: int, head_sizes: int, queries: int, keys: int, *, backward: bool, basis: Basis) -> Work:
    """`pairs` is over all batches and heads, and `head_sizes` is the query's plus the value's."""
    multiply_adds = pairs * head_sizes
    return Work(
        flops=multiply_adds * (5 if backward else 2),
        basis=basis,
        recomputed_flops=multiply_adds if backward else 0,
        category="attention",
        decodes=queries == 1 or (queries <= _MOST_DECODED and keys > 2 * queries),
    )


def head_sizes_of(given: dict[str, Any]) -> int:
    return given["q"].shape[-1] + given["v"].shape[-1] * (2 if "q_v" in given else 1)


def named(names: str, arguments: list[Any]) -> dict[str, Any]:
    """The arguments that were given, under the names that `names` lists in order."""
    return {name: value for name, value in zip(names.split(), arguments, strict=False) if value is not None}


def _count(layout: str, alignment: str, names: str, call: Call) -> Work:
    arguments = call.arguments
    if call.name == "aten::_flash_attention_forward" and len(arguments) == 18:
        arguments = arguments[:10] + arguments[13:]  # the fp8 overload adds three scales
    backward = names.startswith("_") and "forward" not in call.name
    given = named(names, arguments)
    known = {name: value for name, value in given.items() if value is not NOT_RECORDED or name == "_"}
    work = fused_attention(known, layout, alignment, backward=backward)
    return work if len(known) == len(given) else work._replace(basis="upper_bound")  # a flag can only mask pairs


def fused_attention(
    given: dict[str, Any], layout: str = "bshd", alignment: str = "bottom", *, backward: bool = False
) -> Work:
    q: Tensor = given["q"]
    k: Tensor = given["k"]
    v: Tensor = given["v"]
    length_axis, head_axis = (-2, -3) if layout == "bhsd" and len(q.shape) == 4 else (-3, -2)
    queries, keys, sequences = q.shape[length_axis], k.shape[length_axis], prod(q.shape[:-3])
    if "pages" in given:
        keys *= given["pages"].shape[1]
    all_queries = sequences * queries
    if "starts" in given:
        queries, keys, sequences = given["max_q"], given.get("max_k", keys), given["starts"].numel - 1

    left, right = (None if given.get(side, -1) < 0 else given[side] for side in ("left", "right"))
    if given.get("window", 0) > 0:
        left = given["window"] - 1
    if given.get("causal") or given.get("mask_type"):
        right = 0
    from_bottom = alignment == "bottom" or given.get("mask_type") == 2

    def pairs_of(queries: int, keys: int) -> int:
        return attended_pairs(queries, keys, (keys - queries) * from_bottom, left, right, given.get("chunk", 0))

    ragged = any(name in given for name in (*_LENGTHS, "new_keys"))
    heads, mask = q.shape[head_axis], given.get("mask")
    pairs, exact = heads * min(sequences * pairs_of(queries, keys), all_queries * keys), not (ragged or mask)
    if mask and mask.data and not ragged and left is None:
        kept, of = mask.data  # the causal flag is already in it
        pairs, exact = heads * all_queries * keys * kept // of, True
    elif ragged and not mask and (lengths := _lengths(given, sequences, queries, keys)):
        pairs, exact = heads * sum(number * pairs_of(*each) for each, number in lengths.items()), True

    reads_all = not any(name in given for name in ("mask", "pages", "used_keys", "new_keys"))
    work = attention_work(
        pairs, head_sizes_of(given), queries, keys, backward=backward, basis="exact" if exact else "upper_bound"
    )
    return work._replace(
        bytes=(2 * q.nbytes + k.nbytes + v.nbytes) * (2 if backward else 1) if exact and reads_all else None,
        shape=shape_text((sequences, heads, queries, q.shape[-1]), (k.shape[head_axis], keys))
        + " causal" * (right == 0)
        + " backward" * backward,
        dtype=q.dtype,
    )


def _lengths(given: dict[str, Any], sequences: int, queries: int, keys: int) -> Counter[tuple[int, int]] | None:
    """How many sequences have each number of queries and keys, if `record` read all that decides it."""
    if any(given[name].data is None for name in _LENGTHS if name in given):
        return None

    def each_has(used: str, starts: str, otherwise: int) -> list[int]:
        if used in given:
            return list(given[used].data)
        return (
            [end - start for start, end in pairwise(given[starts].data)] if starts in given else [otherwise] * sequences
        )

    added = each_has("", "new_starts", given["new_keys"].shape[-3] if "new_keys" in given else 0)
    held = zip(each_has("used_keys", "key_starts", keys), added, each_has("padding", "", 0), strict=True)
    all_keys = (max(old + new - skipped, 0) for old, new, skipped in held)
    return Counter(zip(each_has("used_queries", "starts", queries), all_keys, strict=True))


for _name, (_layout, _alignment, _names) in (_OPERATORS | _OUTER_OPERATORS).items():
    add(Formula(partial(_count, _layout, _alignment, _names), "attention", _name in _OUTER_OPERATORS), _name)
