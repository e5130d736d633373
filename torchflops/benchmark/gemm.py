"""One GEMM on random data, with its check against float64."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor

from torchflops.analysis.reports.formatting import size
from torchflops.benchmark.plan import EIGHT_BIT
from torchflops.trace.metadata import BenchCase

# The inputs' type, the output's, and a relative error that is well above what rounding explains.
_TYPES = {
    "fp64": (torch.float64, torch.float64, 1e-11),
    "fp32": (torch.float32, torch.float32, 1e-4),
    "tf32": (torch.float32, torch.float32, 5e-3),
    "fp16": (torch.float16, torch.float16, 1e-2),
    "bf16": (torch.bfloat16, torch.bfloat16, 4e-2),
    "fp8": (torch.float8_e4m3fn, torch.bfloat16, 2e-1),
    "int8": (torch.int8, torch.int32, 0.0),
}
_NEEDS_CAPABILITY = {"tf32": (8, 0), "bf16": (8, 0), "fp8": (8, 9)}
_SAMPLED = 64
_PIECE = 2**24
_USABLE_MEMORY = 0.9


def free_bytes(device: str) -> int:
    if device == "cpu":
        return int(psutil.virtual_memory().available * _USABLE_MEMORY)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int((torch.cuda.mem_get_info(device)[0] + cached) * _USABLE_MEMORY)


def bytes_needed(case: BenchCase) -> int:
    inputs, output, _ = _TYPES[case.precision]
    outputs = case.m * case.n * (2 if _scales(case) else 1)
    return case.batch * ((case.m + case.n) * case.k * inputs.itemsize + outputs * output.itemsize)


def largest_square(device: str, precision: str) -> int:
    return math.isqrt(free_bytes(device) // bytes_needed(BenchCase(device=device, precision=precision, m=1, n=1, k=1)))


def _scales(case: BenchCase) -> bool:
    return (case.alpha, case.beta) != (1, 0)


def why_not(case: BenchCase) -> str | None:
    if case.device == "cpu":
        if case.precision in ("tf32", "fp8"):
            return "a CPU has no arithmetic in this format"
    elif (needed := _NEEDS_CAPABILITY.get(case.precision, (0, 0))) > torch.cuda.get_device_capability(case.device):
        return f"needs compute capability {needed[0]}.{needed[1]}"
    if case.precision in EIGHT_BIT and (case.batch > 1 or _scales(case)):
        return "torch has no 8-bit product with a batch, alpha or beta"
    for device in (case.device, *(["cpu"] if case.transfer else [])):
        if bytes_needed(case) > free_bytes(device):
            return (
                f"needs {bytes_needed(case):,} bytes ({size(bytes_needed(case))}), and {device} has "
                f"{size(free_bytes(device))} free"
            )
    return None


def _set_precision(undo: ExitStack, on_cpu: bool, tf32: bool) -> None:
    """torch's newer API can be read and restored whichever of the two the user used, so it comes first."""
    if not hasattr(torch.backends.mkldnn, "matmul"):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        return
    backend: Any = torch.backends.mkldnn.matmul if on_cpu else torch.backends.cuda.matmul
    previous = backend.fp32_precision
    backend.fp32_precision = "none"  # reads as what it would inherit
    undo.callback(setattr, backend, "fp32_precision", "none" if backend.fp32_precision == previous else previous)
    backend.fp32_precision = "tf32" if tf32 else "ieee"


@contextmanager
def settings(case: BenchCase) -> Iterator[None]:
    with ExitStack() as undo:
        on_cpu = case.device == "cpu"
        _set_precision(undo, on_cpu, case.precision == "tf32")
        if case.threads:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(case.threads)
        undo.enter_context(torch.autocast("cpu" if on_cpu else "cuda", enabled=False))
        if not on_cpu:
            undo.enter_context(torch.cuda.device(case.device))
        yield


class Product:
    def __init__(self, case: BenchCase) -> None:
        self._case = case
        self._inputs, output, self.tolerance = _TYPES[case.precision]
        self._random = torch.Generator(case.device).manual_seed(0)
        self._batch = (case.batch,) * (case.batch > 1)
        self.a = self._operand(case.m, case.k, case.layout[0])
        self.b = self._operand(case.k, case.n, case.layout[1])
        self._added = self._operand(case.m, case.n, "n") if _scales(case) else None
        self._one = torch.ones((), device=case.device, dtype=torch.float32)
        # Poisoned, so that an element that the kernel never wrote shows.
        self.out = torch.full(
            (*self._batch, case.m, case.n),
            math.nan if output.is_floating_point else -(2**31),
            dtype=output,
            device=case.device,
        )
        # The checked rows and columns are drawn in float64, so the error includes the rounding of the inputs.
        batches = (_every(case.batch, 2),) * len(self._batch)
        rows, columns = _every(case.m, _SAMPLED), _every(case.n, _SAMPLED)
        self._checked = (*batches, rows, columns)
        self._reference = (
            case.alpha
            * self._redrawn(self.a[(*batches, rows)])
            @ self._redrawn(self.b[(*batches, slice(None), columns)])
        )
        if self._added is not None:
            self._reference += case.beta * self._added[self._checked].double()

    def _draw(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._inputs == torch.int8:
            return torch.randint(-100, 100, shape, generator=self._random, device=self._case.device, dtype=dtype)
        return torch.randn(shape, generator=self._random, device=self._case.device, dtype=dtype)

    def _operand(self, rows: int, columns: int, layout: str) -> Tensor:
        shape = (*self._batch, *((columns, rows) if layout == "t" else (rows, columns)))
        operand = torch.empty(shape, dtype=self._inputs, device=self._case.device)
        for piece in operand.view(-1).split(_PIECE):
            piece.copy_(self._draw(piece.shape, torch.float64 if self._inputs == torch.float64 else torch.float32))
        return operand.mT if layout == "t" else operand

    def _redrawn(self, part: Tensor) -> Tensor:
        exact = self._draw(part.shape, torch.float64)
        part.copy_(exact)
        return exact

    def run(self) -> None:
        case, a, b, out = self._case, self.a, self.b, self.out
        if case.precision == "fp8":
            torch._scaled_mm(
                a, b, self._one, self._one, out_dtype=out.dtype, use_fast_accum=case.fast_accumulation, out=out
            )
        elif case.precision == "int8":
            torch._int_mm(a, b, out=out)
        elif self._added is not None:
            (torch.baddbmm if self._batch else torch.addmm)(
                self._added, a, b, alpha=case.alpha, beta=case.beta, out=out
            )
        else:
            torch.matmul(a, b, out=out)

    def error(self) -> float:
        """The norm of the difference over the norm of the reference; infinite if any output is not a number."""
        if self.out.is_floating_point() and not all(
            piece.isfinite().all() for piece in self.out.view(-1).split(_PIECE)
        ):
            return math.inf
        # A few outputs can cancel to nearly 0 by chance; their expected size is the fair measure then.
        expected = abs(self._case.alpha) * math.sqrt(self._case.k * self._reference.numel())
        return float((self.out[self._checked].double() - self._reference).norm()) / max(
            float(self._reference.norm()), expected
        )


class Transferring(Product):
    """The product with its copies from and to the host, waiting for the last."""

    def __init__(self, case: BenchCase) -> None:
        super().__init__(case)
        pinned = case.transfer == "pinned"
        self._host = [
            torch.empty_like(each, device="cpu", pin_memory=pinned).copy_(each) for each in (self.a, self.b, self.out)
        ]

    def run(self) -> None:
        self.a.copy_(self._host[0], non_blocking=True)
        self.b.copy_(self._host[1], non_blocking=True)
        super().run()
        self._host[2].copy_(self.out)


def _every(length: int, most: int) -> slice:
    """Evenly spread, and ending on the last, where a kernel's edge handling shows."""
    step = -(-length // most)
    return slice((length - 1) % step, None, step)
