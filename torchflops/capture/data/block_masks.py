"""Counts the pairs that a flex attention kernel attends to.

The kernel's arguments list its full and partial blocks. What is unmasked inside a partial one is known only to the
`mask_mod` of the program's BlockMask, which is asked about them much as `create_block_mask` asks it.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from torchflops.capture.data.readings import Reading, Readings, Values
from torchflops.capture.steps.census import live_objects

_ROWS_ASKED, _FEWEST_ROWS = 2**14, 2**8
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class BlockMasks:
    def __init__(self, readings: Readings, step: Callable[[], int]) -> None:
        self._readings, self._step = readings, step
        self._masks: WeakValueDictionary[int, Any] = WeakValueDictionary()
        """By the address of their counts of partial blocks."""
        self._built_inside: set[str] = set()
        """Kernels whose masks compiled code builds, so that no BlockMask exists."""
        self._read: dict[tuple[object, ...], tuple[int, Reading | None]] = {}
        self._read_in_step = -1

    def on_kernel(self, name: str, arguments: dict[str, Any], constants: dict[str, str]) -> Reading | None:
        """All layers and the backward pass share a mask, so it is read once a step."""
        names = ("KV_NUM_BLKS", "KV_IDX", *["FULL_KV_NUM_BLKS"] * (constants["HAS_FULL_BLOCKS"] == "True"))
        tensors = [arguments[constants[each]] for each in names]
        if self._read_in_step != (step := self._step()):
            self._read, self._read_in_step = {}, step
        key: tuple[object, ...] = StorageWeakRef(tensors[0].untyped_storage()), tensors[0].data_ptr()
        key += tuple(each._version for each in tensors if not each.is_inference())
        mask = None if "DO" in constants and key in self._read else self._mask_of(name, tensors[0])
        asked, reading = self._read.get(key, (0, None))
        is_the_same = asked == id(mask.mask_mod) if mask else "DO" in constants
        reading = self._readings.read(tensors, partial(self._measure, name), same_as=reading if is_the_same else None)
        if mask:
            self._read[key] = id(mask.mask_mod), reading
        return reading

    def _mask_of(self, kernel: str, counts: Tensor) -> Any:
        def known() -> Any:
            mask = self._masks.get(counts.data_ptr())
            return mask if mask and mask.kv_num_blocks.data_ptr() == counts.data_ptr() else None

        if not known() and kernel not in self._built_inside:
            kind = sys.modules["torch.nn.attention.flex_attention"].BlockMask
            for generation in range(3):  # a mask made for this batch is still young
                for each in live_objects({id(kind), *map(id, kind.__subclasses__())}, generation):
                    if type(tensor := vars(each).get("kv_num_blocks")) is Tensor:
                        self._masks[tensor.data_ptr()] = each
                if known():
                    break
            else:
                self._built_inside.add(kernel)
        return known()

    def _measure(self, kernel: str, counts: Tensor, places: Tensor, full: Tensor | None = None) -> Values:
        full = torch.zeros_like(counts) if full is None else full
        if mask := self._mask_of(kernel, counts):
            with suppress(Exception):  # the program's own function
                return _pairs(mask, counts, places, full)
        return {"blocks": [(counts + full).sum(-1)]}


def _pairs(mask: Any, counts: Tensor, places: Tensor, full: Tensor) -> Values:
    """For each of the mask's batches and heads. Of many rows in partial blocks, an even sample is asked about."""
    (queries, keys), (batches, heads, block_rows) = mask.seq_lengths, counts.shape
    height, width = min(mask.BLOCK_SIZE[0], queries), min(mask.BLOCK_SIZE[1], keys)
    up_to = partial(torch.arange, device=counts.device)
    heights = (queries - up_to(block_rows) * height).clamp(0, height)
    ends = (counts * heights).cumsum(-1)
    rows, asked = ends[..., -1:], max(_ROWS_ASKED // (batches * heads), _FEWEST_ROWS)
    stride = (rows.double() / asked).clamp(min=1)
    jitter = (up_to(asked, dtype=torch.float64) * _GOLDEN_RATIO).frac() * (rows > asked)
    row = ((up_to(asked) + jitter) * stride).long()
    block_row = torch.searchsorted(ends, row, right=True).clamp(max=block_rows - 1)
    within, tall = row - (ends - counts * heights).gather(-1, block_row), heights[block_row].clamp(min=1)
    place = block_row * places.shape[-1] + (within // tall).clamp(max=places.shape[-1] - 1)
    query = block_row * height + within % tall
    key = places.flatten(-2).gather(-1, place)[..., None].long() * width + up_to(width)
    kept = _ask(mask.mask_mod, up_to(batches), up_to(heads), query.clamp(0, queries - 1), key.clamp(0, keys - 1))
    kept = (kept.bool() & (key < keys) & (row < rows)[..., None]).sum((-2, -1))
    pairs = (kept * stride[..., 0]).long() + (full * heights).sum(-1) * width
    return {"pairs": [pairs], "sampled": [(rows > asked).sum()]}


def _ask(mask_mod: Callable[..., Tensor], *indices: Tensor) -> Tensor:
    """Nested as torch nests it, so that `table[b][q]` takes no more memory than it does there."""
    for axes in ((None, None, None, 0), (None, None, 0, 0), (None, 0, 0, 0), (0, None, 0, 0)):
        mask_mod = torch.vmap(mask_mod, axes)
    indexing = sys.modules["torch._dynamo._trace_wrapped_higher_order_op"].TransformGetItemToIndex
    with torch._C._EnableTorchFunction(), indexing():
        return mask_mod(*indices)
