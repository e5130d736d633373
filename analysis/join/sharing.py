"""Splits an operator's arithmetic over the kernels that it launched."""

import numpy as np

from torchflops.analysis.devices.kernels import Kernel
from torchflops.columns import Array, Coded, Groups, indices

_CLAIM = {"math": 3, "unknown": 2, "helper": 1}


def carriers(calls: Groups, kernels: Coded[Kernel], is_copy: Array, declared: Array) -> Array:
    """The kernels of each call that did its arithmetic: those known to, or else the unrecognised, or else all.

    Declared work may be in any kernel that is not a known helper.
    """
    claim = np.where(is_copy, 0, kernels.map(lambda kernel: _CLAIM[kernel.role]).array(np.int8))
    claim = np.where(declared, np.minimum(claim, _CLAIM["unknown"]), claim)
    carrying: Array = (claim == calls.max(claim)[calls.ids]) & (claim > 0)
    return carrying


def leaders(groups: Groups, carrying: Array) -> Array:
    """For each row, the first carrying row of its group, or else the group's first row."""
    position, length = np.arange(len(carrying)), max(len(carrying), 1)
    return groups.min(np.where(carrying, position, position + length))[groups.ids] % length


def gradient_parts(calls: Groups, kernels: Coded[Kernel], carrying: Array) -> Array:
    """1 for the kernels of a convolution's input gradient and 2 for its weight gradient; 0 where that is unclear."""
    part = kernels.map(lambda kernel: {"input": 1, "weight": 2}.get(kernel.gradient or "", 0)).array(np.int8)

    def in_call(rows: Array) -> Array:
        found: Array = calls.sum(rows & carrying)[calls.ids]
        return found

    # A plain GEMM computes the gradient that no other kernel claims. Of two, the input gradient comes first.
    position = np.arange(len(part))
    second = position == calls.max(np.where(carrying, position, -1))[calls.ids]
    unclaimed = np.select(
        [in_call(part == 2) > 0, in_call(part == 1) > 0, in_call(part == 0) == 2], [1, 2, 1 + second], 0
    )
    part = np.where(part == 0, unclaimed, part)
    return np.where((in_call(part == 1) > 0) & (in_call(part == 2) > 0), part, 0)


class Shares:
    """Divides a total among each group's carrying rows by their duration, in integers that add up exactly."""

    def __init__(self, groups: Groups, carrying: Array, duration: Array) -> None:
        self._carrying = carrying
        self._shared = indices(carrying & (groups.sum(carrying) > 1)[groups.ids])
        self._shared = self._shared[np.argsort(groups.ids[self._shared], kind="stable")]
        ids, weight = groups.ids[self._shared], np.maximum(duration[self._shared], 1)
        running = np.cumsum(weight)
        start = (running - weight)[np.searchsorted(ids, ids)]
        self._whole = (running[np.searchsorted(ids, ids, "right") - 1] - start).astype(object)
        self._before, self._after = (running - weight - start).astype(object), (running - start).astype(object)

    def of(self, totals: Array) -> Array:
        """`totals` holds each row's group's total."""
        shares = np.where(self._carrying, totals, 0)
        total = totals[self._shared].astype(object)
        shares[self._shared] = total * self._after // self._whole - total * self._before // self._whole
        return shares
