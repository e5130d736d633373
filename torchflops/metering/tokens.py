"""Finds how many tokens a batch has, from its shape alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def tokens_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    """The size of `input_ids`, or of a first input that is a matrix of integers. Padding counts."""
    first = args[0] if args else None
    if type(first) in (list, tuple):
        return tokens_in(first, kwargs)  # type: ignore[arg-type]
    named = (first if isinstance(first, Mapping) else kwargs).get("input_ids")
    with torch._C.DisableTorchFunction():
        if isinstance(named, Tensor):
            return named.numel()
        if isinstance(first, Tensor) and first.ndim == 2 and first.dtype in (torch.int64, torch.int32):
            return first.numel()
    return None
