"""Pairwise distances: a subtraction, a power and an addition for each pair and feature."""

from math import prod
from typing import Any

import numpy as np

from torchflops.analysis.formulas.arguments import Tensor
from torchflops.analysis.formulas.registry import formula
from torchflops.analysis.formulas.work import Work


@formula("other", "_cdist_forward", yields_to_inner=True)  # for p = 2 it may run a product instead
def between_two_sets(a: Tensor, b: Tensor, *_: Any) -> Work:
    batch = prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return Work(3 * batch * a.shape[-2] * b.shape[-2] * a.shape[-1], "conventional")


@formula("other", "_pdist_forward")
def within_one_set(points: Tensor, *_: Any) -> Work:
    count, features = points.shape
    return Work(3 * count * (count - 1) // 2 * features, "conventional")
