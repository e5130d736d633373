"""Factorisations and solves by the leading terms of LAPACK's counts (Working Note 41), and FFTs at 5N log2 N."""

from fractions import Fraction
from math import log2, prod
from typing import Any

from torchflops.analysis.formulas import reasons
from torchflops.analysis.formulas.arguments import Tensor
from torchflops.analysis.formulas.registry import Call, Formula, add, formula
from torchflops.analysis.formulas.work import Work, unknown


def _each_matrix(flops: int | Fraction, *operands: Tensor) -> Work:
    """Batch dimensions broadcast."""
    reversed_batches = [each.shape[-3::-1] for each in operands]
    axes = range(max(map(len, reversed_batches)))
    batch = prod(max(sizes[axis] for sizes in reversed_batches if axis < len(sizes)) for axis in axes)
    return Work(int(batch * flops * operands[0].real_multiplies), "conventional")


@formula("other", "linalg_cholesky_ex", "cholesky", "linalg_ldl_factor_ex")
def cholesky(a: Tensor, *_: Any) -> Work:
    return _each_matrix(Fraction(a.shape[-1] ** 3, 3), a)


@formula("other", "linalg_lu_factor_ex")
def lu(a: Tensor, *_: Any) -> Work:
    short, long = sorted(a.shape[-2:])
    return _each_matrix(long * short**2 - Fraction(short**3, 3), a)


@formula("other", "geqrf")
def factor_qr(a: Tensor, *_: Any) -> Work:
    short, long = sorted(a.shape[-2:])
    return _each_matrix(2 * long * short**2 - Fraction(2 * short**3, 3), a)


def _forming_q(m: int, n: int, reflectors: int) -> Fraction:
    return 4 * m * n * reflectors - 2 * (m + n) * reflectors**2 + Fraction(4 * reflectors**3, 3)


@formula("other", "linalg_householder_product")
def form_q(a: Tensor, reflectors: Tensor, *_: Any) -> Work:
    return _each_matrix(_forming_q(a.shape[-2], a.shape[-1], reflectors.shape[-1]), a)


def qr(call: Call) -> Work:
    """A trace lacks arguments that are text. The join infers the mode, and gives it as an attribute."""
    a, *others = call.arguments
    mode = call.attributes.get("mode") or next((each for each in others if isinstance(each, str)), "reduced")
    m, short = a.shape[-2], min(a.shape[-2:])
    forming = 0 if mode == "r" else _forming_q(m, m if mode == "complete" else short, short)
    return Work(factor_qr(a).flops + _each_matrix(forming, a).flops, "conventional")


add(Formula(qr, "other"), "linalg_qr")


@formula("other", "ormqr")
def apply_q(_: Tensor, reflectors: Tensor, other: Tensor, left: bool, *__: Any) -> Work:
    (m, n), k = other.shape[-2:], reflectors.shape[-1]
    return _each_matrix(4 * m * n * k - 2 * (n if left else m) * k**2, other)


def _substitutions(triangles: int, a: Tensor, b: Tensor) -> Work:
    return _each_matrix(triangles * a.shape[-1] * prod(b.shape[-2:]), a, b)


@formula("other", "linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, *_: Any) -> Work:
    return _substitutions(1, a, b)


@formula("other", "triangular_solve")
def triangular_solve(b: Tensor, a: Tensor, *_: Any) -> Work:
    return _substitutions(1, a, b)


@formula("other", "cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, *_: Any) -> Work:
    return _substitutions(2, factor, b)


@formula("other", "linalg_lu_solve", "linalg_ldl_solve")
def pivoted_solve(factors: Tensor, _: Tensor, b: Tensor, *__: Any) -> Work:
    return _substitutions(2, factors, b)


@formula("other", "linalg_inv_ex")
def inverse(a: Tensor, *_: Any) -> Work:
    return _each_matrix(2 * a.shape[-1] ** 3, a)


@formula("other", "cholesky_inverse")
def cholesky_inverse(factor: Tensor, *_: Any) -> Work:
    return _each_matrix(Fraction(2 * factor.shape[-1] ** 3, 3), factor)


@formula("other", "_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_lstsq")
def iterative(*_: Any) -> Work:
    return unknown(reasons.NO_MODEL)


def _fft(shape: list[int], axes: list[int], factor: float) -> Work:
    points = prod(shape[axis] for axis in axes)
    return Work(round(factor * prod(shape) * log2(max(points, 1))), "conventional")


@formula("other", "_fft_c2c")
def complex_fft(x: Tensor, axes: list[int], *_: Any) -> Work:
    return _fft(list(x.shape), axes, 5)


@formula("other", "_fft_r2c")
def real_fft(x: Tensor, axes: list[int], *_: Any) -> Work:
    return _fft(list(x.shape), axes, 2.5)


@formula("other", "_fft_c2r")
def inverse_real_fft(x: Tensor, axes: list[int], _: int, last_size: int, *__: Any) -> Work:
    shape = list(x.shape)
    shape[axes[-1]] = last_size
    return _fft(shape, axes, 2.5)
