"""The operators whose work depends on a mask or on offsets, and what is read of those."""

from functools import reduce
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from torchflops.capture.data.readings import Reading, Readings, Values

_OPERATORS = """
aten::_scaled_dot_product_flash_attention_for_cpu aten::_scaled_dot_product_flash_attention_for_cpu_backward
aten::_cudnn_attention_forward aten::_cudnn_attention_backward aten::_efficient_attention_forward
aten::_efficient_attention_backward aten::_flash_attention_forward aten::_flash_attention_forward.quantized
aten::_flash_attention_forward_no_dropout_inplace aten::_flash_attention_backward aten::_grouped_mm
aten::_scaled_grouped_mm aten::_scaled_grouped_mm_v2 flash_attn::_flash_attn_varlen_forward
flash_attn::_flash_attn_varlen_backward flash_attn_3::fwd flash_attn_3::bwd
"""
DEPEND_ON_DATA = frozenset(_OPERATORS.split())
_LENGTHS = ("cum_seq_", "cu_seqlens_", "seqused_", "seqlen_k", "leftpad_k", "offs")
_MASKS = ("attn_mask", "attn_bias", "bias")
_MASKED = -9000  # older models add -10,000, which is -9,984 in bf16
_ELEMENTS_AT_ONCE = 2**23
_FROM_BOTTOM_RIGHT = 2


def read_arguments(
    readings: Readings, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Reading | None:
    """`names` are all of the operator's arguments. The values are named by their argument's position."""
    given = dict(zip(names, args, strict=False)) | kwargs
    masks = _MASKS * ("query" in given)
    wanted = [
        name for name in given if (name in masks or name.startswith(_LENGTHS)) and isinstance(given[name], Tensor)
    ]
    if not wanted:
        return None
    sizes = None
    if causal := given.get("is_causal") or given.get("custom_mask_type"):
        axis = -3 if "custom_mask_type" in given else -2
        queries, keys = (given[name].shape[axis] if name in given else 0 for name in ("query", "key"))
        sizes = queries, keys, (keys - queries) * (causal == _FROM_BOTTOM_RIGHT)

    def measure(*tensors: Tensor) -> Values:
        return {
            str(names.index(name)): _unmasked(tensor, sizes) if name in masks else [tensor]
            for name, tensor in zip(wanted, tensors, strict=True)
        }

    return readings.read([given[name] for name in wanted], measure)


def _unmasked(mask: Tensor, causal: tuple[int, int, int] | None) -> tuple[Tensor, int]:
    """How many of how many pairs. `causal` has the queries, the keys and the diagonal of a flag that applies too."""
    if 0 in mask.stride():
        mask = mask.as_strided(
            [size if step else 1 for size, step in zip(mask.shape, mask.stride(), strict=True)], mask.stride()
        )
    if causal:
        mask = mask.expand(*mask.shape[:-2], *causal[:2])
    rows = max(_ELEMENTS_AT_ONCE * mask.shape[-2] // max(mask.numel(), 1), 1)

    def kept_in(index: int, part: Tensor) -> Tensor:
        kept = part if part.dtype == torch.bool else part > _MASKED
        return (kept.tril(causal[2] + index * rows) if causal else kept).sum()

    parts = mask.split(rows, -2) if rows < mask.shape[-2] else [mask]
    return reduce(torch.add, starmap(kept_in, enumerate(parts))), mask.numel()
