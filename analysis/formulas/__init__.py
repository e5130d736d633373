"""Operator formulas, one module a family. Importing a module registers its operators."""

from torchflops.analysis.formulas import (
    attention,
    blas,
    convolutions,
    distances,
    libraries,
    linalg,
    opaque,
    products,
    recurrent,
    templates,
    unwrapped,
)

__all__ = [
    "attention",
    "blas",
    "convolutions",
    "distances",
    "libraries",
    "linalg",
    "opaque",
    "products",
    "recurrent",
    "templates",
    "unwrapped",
]
