"""What a formula says of one operator call."""

from typing import Literal, NamedTuple, get_args

from torchflops.names import Precision, Unit

Basis = Literal["exact", "counted", "sampled", "executed", "conventional", "declared", "upper_bound", "unknown"]
BASES: tuple[Basis, ...] = get_args(Basis)
"""From the most to the least trusted. A sum keeps the last that it holds."""
Stage = Literal["train", "eval", "prefill", "decode", "mixed"]
Category = Literal[
    "matmul", "convolution", "attention", "elementwise", "reduction and norm", "copies", "collectives", "other"
]


class Gemm(NamedTuple):
    batch: int
    m: int
    n: int
    k: int

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + (f" batch {self.batch}" if self.batch != 1 else "")


class Work(NamedTuple):
    flops: int = 0
    basis: Basis = "exact"
    reason: str | None = None
    """Why the basis is `unknown`: a key of `reasons.REMEDIES`."""
    category: Category | None = None
    epilogue_flops: int = 0
    recomputed_flops: int = 0
    bytes: int | None = None
    elements: int | None = None
    """In a list of tensors, whose type only the kernel's name tells."""
    shape: str | None = None
    dtype: str | None = None
    gemm: Gemm | None = None
    layout: str | None = None
    """`n` or `t` for each operand of a product, as it lies in memory."""
    two_gradients: bool = False
    """Half of `flops` is a convolution's input gradient and half its weight gradient."""
    decodes: bool = False
    """Attention from a sequence's newest token alone."""
    precision: Precision | None = None
    unit: Unit | None = None
    """With `precision`: known from outside the kernel's name."""

    def without_sizes(self) -> "Work":
        return Work(
            min(self.flops, 1),
            self.basis,
            self.reason,
            self.category,
            bytes=self.bytes and 1,
            dtype=self.dtype,
            precision=self.precision,
            unit=self.unit,
        )


def unknown(reason: str) -> Work:
    return Work(basis="unknown", reason=reason)


def shape_text(*shapes: tuple[int, ...]) -> str:
    return " ".join("[" + ",".join(map(str, shape)) + "]" for shape in shapes)
