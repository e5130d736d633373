"""The fixed names that users type, and the checks of what they type."""

import operator
from typing import Literal, get_args

from torchflops.errors import TorchflopsError

VERSION = "0.1.0"
KnownPrecision = Literal["fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp4", "int8"]
KnownUnit = Literal["tensor_core", "cuda_core", "cpu"]
Precision = Literal[KnownPrecision, "unknown"]
Unit = Literal[KnownUnit, "unknown"]

PRECISIONS: tuple[KnownPrecision, ...] = get_args(KnownPrecision)
UNITS: tuple[KnownUnit, ...] = get_args(KnownUnit)
UNIT_TITLES = {"tensor_core": "tensor core", "cuda_core": "CUDA core", "cpu": "CPU", "unknown": "unknown"}
PLOTS = ("roofline", "sizes", "units", "threads", "time")
METER_VIEWS = ("stage", "stretch", "rank", "step")

_ALIASES = {
    "float64": "fp64",
    "double": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
}


def check_precision(name: str) -> KnownPrecision:
    plain = str(name).strip().lower().removeprefix("torch.")
    if (precision := _ALIASES.get(plain, plain)) not in PRECISIONS:
        raise TorchflopsError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")
    return precision


def check_unit(name: str) -> KnownUnit:
    if (unit := "_".join(name.lower().replace("-", " ").split()).removesuffix("s")) not in UNITS:
        raise TorchflopsError(f"unknown unit {name!r}; choose from {', '.join(UNITS)}")
    return unit


def declared_count(value: float) -> int:
    """A user's number of FLOPs or bytes. Raises TypeError, ValueError or OverflowError if it is none."""
    if (count := round(value) if isinstance(value, float) else operator.index(value)) < 0:
        raise ValueError(f"it returned {count}")
    return count


PLUMBING = frozenset(("torch", "torchflops", "functorch", "triton", "einops", "opt_einsum"))
"""Packages whose lines are neither the user's nor a model's."""
