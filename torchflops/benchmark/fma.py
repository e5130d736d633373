"""A kernel of nothing but fused multiply-adds, whose result is checked, so that no compiler can delete its loop."""

import math

import torch
import triton
import triton.language as tl

from torchflops.capture.regions import region
from torchflops.trace.metadata import BenchCase

_CHAINS_PER_BLOCK = 2048  # 8 independent ones in each of 256 threads
_BLOCKS_PER_SM = 16
_UNROLLED = 64
_ROUNDS = 128


@triton.jit  # type: ignore[untyped-decorator]
def fma_chains(
    values: tl.tensor, factors: tl.tensor, rounds: tl.int32, CHAINS: tl.constexpr, UNROLLED: tl.constexpr
) -> None:
    lanes = tl.program_id(0) * CHAINS + tl.arange(0, CHAINS)
    scale, step = tl.load(factors), tl.load(factors + 1)
    value = (lanes % 1000).to(scale.dtype)
    for _ in range(rounds):
        for _unrolled in tl.static_range(UNROLLED):
            value = tl.fma(value, scale, step)
    tl.store(values + lanes, value)


class FmaChains:
    tolerance = 0.0

    def __init__(self, case: BenchCase) -> None:
        dtype = torch.float64 if case.precision == "fp64" else torch.float32
        self._precision = case.precision
        self._blocks = _BLOCKS_PER_SM * torch.cuda.get_device_properties(case.device).multi_processor_count
        self._values = torch.full((self._blocks * _CHAINS_PER_BLOCK,), math.nan, dtype=dtype, device=case.device)
        self._factors = torch.ones(2, dtype=dtype, device=case.device)

    def run(self) -> None:
        with region("fma", 2 * self._values.numel() * _ROUNDS * _UNROLLED, precision=self._precision, unit="cuda_core"):
            fma_chains[(self._blocks,)](self._values, self._factors, _ROUNDS, _CHAINS_PER_BLOCK, _UNROLLED, num_warps=8)

    def error(self) -> float:
        expected = torch.arange(len(self._values), device=self._values.device) % 1000 + _ROUNDS * _UNROLLED
        return float((self._values - expected).abs().max())
