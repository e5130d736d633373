"""Work on a CPU outside PyTorch: the calls in MKL's log, and instructions that were counted."""

from collections.abc import Callable

from torchflops.analysis.formulas import linalg, reasons
from torchflops.analysis.formulas.arguments import PRECISION_OF_DTYPE, Tensor
from torchflops.analysis.formulas.products import gemm_work
from torchflops.analysis.formulas.registry import Call, Formula, add
from torchflops.analysis.formulas.work import Category, Gemm, Work, unknown
from torchflops.errors import plural
from torchflops.markers import BLAS, COUNTED

_TYPES = {"s": "float32", "d": "float64", "c": "complex64", "z": "complex128"}
_NO_ARITHMETIC = ["copy", "swap", "amax", "amin", "lacpy", "laset", "laswp", "omatcopy", "imatcopy"]


class _Routine:
    """A call's letters and its integers, each in the order of the Fortran interface."""

    def __init__(self, dtype: str, arguments: list[str | int]) -> None:
        self.dtype = dtype
        self.letters = "".join(each for each in arguments if isinstance(each, str)).upper()
        self.sizes = [each for each in arguments if isinstance(each, int)]
        self.used = 0
        """How many of the integers a count has read. The rest are strides and workspaces."""

    def matrix(self, *positions: int) -> Tensor:
        self.used = max(self.used, max(positions) + 1)
        return Tensor(tuple(self.sizes[each] for each in positions), self.dtype)

    def product(self, batch: int = 1) -> Work:
        m, n, k = self.sizes[:3]
        a, b = (Tensor((batch, k, side), self.dtype) for side in (m, n))
        return gemm_work(Gemm(batch, m, n, k), a, b)._replace(layout=None, category="matmul")

    def costs(self, flops: int, *positions: int, category: Category = "matmul") -> Work:
        """So many for each combination of the sizes at these positions."""
        sizes = self.matrix(*positions)
        return Work(flops * sizes.numel * sizes.real_multiplies, "conventional", category=category)

    @property
    def side(self) -> int:
        """The position of the size that the square operand has."""
        return int(self.letters[0] == "R")


def _sum(*works: Work) -> Work:
    return Work(sum(each.flops for each in works), "conventional")


def _solve(call: _Routine) -> Work:
    return linalg.cholesky_solve(call.matrix(0, 1), call.matrix(0, 0))


def _least_squares(call: _Routine) -> Work:
    (short, long), sides = sorted(call.sizes[:2]), call.matrix(2).numel
    solving = sides * (4 * long * short - short**2) * call.matrix(0).real_multiplies
    return _sum(linalg.factor_qr(call.matrix(0, 1)), Work(solving))


_COUNTS: dict[str, Callable[[_Routine], Work]] = {
    "gemm gemm3m": _Routine.product,
    "gemm_batch_strided": lambda call: call.product(call.sizes[-1]),
    "gemv": lambda call: call.costs(2, 0, 1),
    "symv hemv spmv hpmv syr2 her2 spr2 hpr2": lambda call: call.costs(2, 0, 0),
    "ger geru gerc": lambda call: call.costs(2, 0, 1),
    "trmv trsv tpmv tpsv syr her spr hpr": lambda call: call.costs(1, 0, 0),
    "symm hemm": lambda call: call.costs(2, 0, 1, call.side),
    "trmm trsm": lambda call: call.costs(1, 0, 1, call.side),
    "syrk herk gemmt": lambda call: call.costs(1, 0, 0, 1),
    "syr2k her2k": lambda call: call.costs(2, 0, 0, 1),
    "dot dotu dotc nrm2": lambda call: call.costs(2, 0, category="reduction and norm"),
    "znrm2 cnrm2": lambda call: call.costs(4, 0, category="reduction and norm"),
    "asum": lambda call: call.costs(1, 0, category="reduction and norm"),
    "axpy": lambda call: call.costs(2, 0, category="elementwise"),
    "axpby": lambda call: call.costs(3, 0, category="elementwise"),
    "rot": lambda call: call.costs(6, 0, category="elementwise"),
    "scal": lambda call: call.costs(1, 0, category="elementwise"),
    "getrf": lambda call: linalg.lu(call.matrix(0, 1)),
    "potrf sytrf hetrf trtri": lambda call: linalg.cholesky(call.matrix(0, 0)),
    "getrs potrs sytrs hetrs": _solve,
    "trtrs": lambda call: linalg.solve_triangular(call.matrix(0, 0), call.matrix(0, 1)),
    "gesv": lambda call: _sum(linalg.lu(call.matrix(0, 0)), _solve(call)),
    "posv sysv hesv": lambda call: _sum(linalg.cholesky(call.matrix(0, 0)), _solve(call)),
    "getri": lambda call: _sum(linalg.inverse(a := call.matrix(0, 0)), Work(-linalg.lu(a).flops)),
    "potri": lambda call: linalg.cholesky_inverse(call.matrix(0, 0)),
    "geqrf gelqf geqlf gerqf": lambda call: linalg.factor_qr(call.matrix(0, 1)),
    "orgqr ungqr": lambda call: linalg.form_q(call.matrix(0, 1), call.matrix(2)),
    "ormqr unmqr": lambda call: linalg.apply_q(c := call.matrix(0, 1), call.matrix(2), c, not call.side),
    "gels": _least_squares,
}
_BY_NAME = {name: count for names, count in _COUNTS.items() for name in names.split()}


def _logged(call: Call) -> Work:
    name, threads = call.name.removeprefix(BLAS), call.attributes["threads"]
    routine = _Routine(_TYPES.get(name[0], "unknown"), call.attributes["arguments"])
    if name.endswith(tuple(_NO_ARITHMETIC)):
        return Work(category="copies")
    count = _BY_NAME.get(name[1:]) if name[0] in _TYPES else None
    work = count(routine) if count else unknown(reasons.NO_FORMULA)
    if name[1:] in ("potrf", "posv") and routine.sizes[-1]:  # `info`: it stopped part of the way
        work = unknown(reasons.CALL_FAILED)
    sizes = work.shape or " ".join(
        [*routine.letters, ("x" if count else ",").join(map(str, routine.sizes[: routine.used or None]))]
    )
    return work._replace(
        shape=sizes + f" on {plural(threads or 0, 'thread')}" * bool(threads),
        dtype=routine.dtype,
        precision=PRECISION_OF_DTYPE.get(routine.dtype),
    )


def _counted(call: Call) -> Work:
    said = call.attributes
    if "flops" not in said:
        return unknown(reasons.UNDECODED)
    return Work(said["flops"], "sampled" if said.get("sampled") else "counted", precision=said["precision"])


add(Formula(_logged, "other", needs_shapes=False), f"{BLAS}*")
add(Formula(_counted, "other", needs_shapes=False), f"{COUNTED}*")
