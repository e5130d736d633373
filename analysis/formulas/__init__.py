"""Operator formulas, one module a family. Importing a module registers its operators."""

from torchflops.analysis.formulas import attention, convolutions, linalg, products, recurrent, templates
from torchflops.analysis.formulas.registry import formula_for, register_formula, work_of

__all__ = [
    "attention",
    "convolutions",
    "formula_for",
    "linalg",
    "products",
    "recurrent",
    "register_formula",
    "templates",
    "work_of",
]
