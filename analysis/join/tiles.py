"""What a GEMM kernel's tile costs: padded arithmetic, and SMs left idle in the last wave."""

import re
from functools import cache
from math import prod
from typing import NamedTuple

from torchflops.analysis.devices.kernels import rules, signature
from torchflops.analysis.devices.patterns import Patterns
from torchflops.analysis.formulas.work import Gemm


class Tiling(NamedTuple):
    padded: Gemm
    wave_fill: float
    """The share of SM time slots that hold a tile."""


@cache
def _schemes() -> Patterns[re.Pattern[str]]:
    return Patterns({re.compile(rule["pattern"]): rule["pattern"] for rule in rules()["tiles"]})


@cache
def _tile(kernel: str) -> dict[str, int] | None:
    for scheme in _schemes().matching(whole := signature(kernel)):
        if found := scheme.search(whole):
            sizes = {name: int(size) for name, size in found.groupdict().items()}
            return sizes if all(sizes.values()) else None
    return None


def tiling(kernel: str, gemm: Gemm, grid: str | None, sm_count: int | None) -> Tiling | None:
    if not (tile := _tile(kernel)) or not gemm.flops:
        return None
    if gemm.n == 1:  # cuBLAS lays a matrix-vector product's long side along the same axis either way
        gemm = gemm._replace(m=1, n=gemm.m)
    m, n = (
        round_up(size, tile[side] * tile.get(f"cluster_{side}", 1)) for side, size in (("m", gemm.m), ("n", gemm.n))
    )
    blocks = gemm.batch * (m // tile["m"]) * (n // tile["n"])
    launched = [int(size) for size in re.findall(r"\d{1,10}", grid or "")] or [1]
    if "splitK" in kernel:
        blocks = max(blocks, prod(launched))
    elif gemm.batch == 1 and "nvjet" not in kernel and "Cijk" not in kernel:
        blocks *= max(launched[-1], 1)  # slices of k
    balanced = "segment_k_on" in kernel  # stream-K spreads the last wave over all SMs
    return Tiling(
        Gemm(gemm.batch, m, n, round_up(gemm.k, tile.get("k", 1))),
        1.0 if balanced or not sm_count else blocks / round_up(blocks, sm_count),
    )


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
