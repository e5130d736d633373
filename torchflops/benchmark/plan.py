"""Turns what the user asked for into a list of cases."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from torchflops.analysis.metrics.ledger import summed
from torchflops.api import analyze_traces
from torchflops.errors import TorchflopsError
from torchflops.files import StrPath
from torchflops.names import check_precision
from torchflops.trace.metadata import BenchCase

Choices = str | int | Iterable[Any] | None

PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8")
CPU_SIZES = (64, 128, 256, 512, 1024)
GPU_SIZES = (512, 1024, 2048, 4096, 8192)
EIGHT_BIT = ("fp8", "int8")
_HEAVIEST = 5
_MAX_CASES = 10_000


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    batch: int = 1
    layout: str | None = None


def listed(choices: Choices) -> list[Any]:
    """A comma-separated text, one value, or several."""
    if isinstance(choices, str):
        return [each for each in re.split(r"\s*[,;]\s*|(?<=\w)\s+(?=\w\w)", choices.strip()) if each]
    return [] if choices is None else list(choices) if isinstance(choices, Iterable) else [choices]


def positive(text: object, what: str) -> int:
    if not re.fullmatch(r"\d{1,10}", str(text).strip()) or not int(str(text)):
        raise TorchflopsError(f"{what} must be a positive whole number, not {text!r}")
    return int(str(text))


def parse_sizes(sizes: Choices) -> Iterator[int]:
    """`1024`, `256:4096` (doubling), or `1000:2000:100` (in steps); both ends count."""
    for text in listed(sizes):
        first, *rest = (positive(part, "a size") for part in str(text).split(":"))
        if len(rest) > 2 or (rest and rest[0] < first):
            raise TorchflopsError(f"a range of sizes is FIRST:LAST or FIRST:LAST:STEP, not {text!r}")
        if len(rest) == 2:
            yield from range(first, rest[0] + 1, rest[1])[: _MAX_CASES + 1]
        else:
            yield from (first << doublings for doublings in range(((rest[0] if rest else first) // first).bit_length()))


def parse_shape(shape: Any) -> Shape:
    sizes = re.split(r"\s*[xX\u00d7]\s*", shape) if isinstance(shape, str) else listed(shape)
    if len(sizes) != 3:
        raise TorchflopsError(f"a shape is MxNxK, not {shape!r}")
    m, n, k = (positive(size, "a dimension") for size in sizes)
    return Shape(m, n, k)


def heaviest_shapes(trace: StrPath) -> list[Shape]:

    ledger = analyze_traces(trace).results.ledger
    gemms = summed(ledger[ledger.gemm.test(bool) & (ledger.math_ns > 0)], "gemm", "layout")
    if not len(gemms):
        raise TorchflopsError(f"{trace} holds no GEMM with a recorded shape")
    gemms = gemms[(-gemms.duration_ns).argsort()[:_HEAVIEST]]
    return [
        Shape(g.m, g.n, g.k, g.batch, layout)
        for g, layout in zip(gemms.gemm.tolist(), gemms.layout.tolist(), strict=True)
        if g
    ]


def chosen(choices: Choices, allowed: tuple[str, ...], what: str) -> list[str]:
    values = [str(each).lower() for each in listed(choices)]
    if wrong := [each for each in values if each not in allowed]:
        raise TorchflopsError(f"unknown {what} {wrong[0]!r}; choose from {', '.join(allowed)}")
    return values


@dataclass(frozen=True)
class Sweep:
    shapes: list[Shape]
    """Empty for sizes that suit each device."""
    precisions: list[str]
    batches: list[int]
    layouts: list[str]
    threads: list[int]
    caches: list[str]
    modes: list[str]
    alpha: float
    beta: float
    transfers: bool
    fast_accumulation: bool

    def __post_init__(self) -> None:
        if not (math.isfinite(self.alpha + self.beta) and self.alpha):
            raise TorchflopsError("alpha and beta must be finite, and alpha not 0")
        if len(self.shapes) > _MAX_CASES:
            raise TorchflopsError(f"a sweep is limited to {_MAX_CASES:,} shapes")

    def cases(self, device: str, default_threads: int, default_sizes: Iterable[int]) -> list[BenchCase]:
        on_cpu = device == "cpu"
        combinations = product(
            self.modes,
            self.caches,
            [None, *(("pageable", "pinned") if self.transfers and not on_cpu else ())],
            self.precisions,
            self.shapes or [Shape(n, n, n) for n in default_sizes],
            self.batches or [0],
            self.layouts or [""],
            (self.threads or [default_threads]) if on_cpu else [None],
        )
        cases = (
            BenchCase(
                device=device,
                precision=precision,
                m=shape.m,
                n=shape.n,
                k=shape.k,
                batch=batch or shape.batch,
                # cuBLAS has 8-bit kernels for this one layout.
                layout=layout or ("nt" if precision in EIGHT_BIT else shape.layout or "nn"),
                alpha=self.alpha,
                beta=self.beta,
                fast_accumulation=self.fast_accumulation and precision == "fp8",
                threads=threads,
                cache=cache,
                mode=mode,
                transfer=transfer,
            )
            for mode, cache, transfer, precision, shape, batch, layout, threads in combinations
        )
        return list(dict.fromkeys(cases))


def parse_precisions(precisions: Choices) -> list[str]:
    return chosen([check_precision(each) for each in listed(precisions)], PRECISIONS, "precision") or list(PRECISIONS)
