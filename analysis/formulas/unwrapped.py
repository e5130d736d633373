"""Work that `record` saw below any operator: cuBLAS's products, and hand-written Triton kernels."""

import re
from typing import Any

from torchflops.analysis.formulas import reasons
from torchflops.analysis.formulas.arguments import Tensor
from torchflops.analysis.formulas.products import gemm_work
from torchflops.analysis.formulas.registry import Call, Formula, add
from torchflops.analysis.formulas.triton_ir.execution import CannotFollowError, Execution, Products
from torchflops.analysis.formulas.triton_ir.parsing import parsed
from torchflops.analysis.formulas.work import Gemm, Work, unknown
from torchflops.markers import CUBLAS_PRODUCT, TRITON
from torchflops.names import Precision

_CUBLAS_TYPES = {
    "R_64F": "float64",
    "R_32F": "float32",
    "R_16F": "float16",
    "R_16BF": "bfloat16",
    "R_8I": "int8",
    "C_64F": "complex128",
    "C_32F": "complex64",
    "R_4F_E2M1": "float4_e2m1fn_x2",
    "R_8F_E4M3": "float8_e4m3fn",
    "R_8F_E5M2": "float8_e5m2",
}
_PRECISIONS: dict[str, Precision] = {
    "f64": "fp64",
    "f32": "fp32",
    "tf32": "tf32",
    "f16": "fp16",
    "fp16": "fp16",
    "bf16": "bf16",
    "i8": "int8",
    "e4m3": "fp8",
    "e5m2": "fp8",
    "e2m1": "fp4",
}
_NARROW = re.compile(r"e\dm\d|f[48]|fp8")


def _cublas(call: Call) -> Work:
    gemm, dtype = Gemm(*(call.attributes[each] for each in Gemm._fields)), _CUBLAS_TYPES[call.attributes["type"]]
    a, b = (Tensor((gemm.batch, gemm.k, side), dtype) for side in (gemm.m, gemm.n))
    work = gemm_work(gemm, a, b)._replace(layout=None)
    if not call.attributes.get("triangular"):
        return work
    return work._replace(flops=work.flops // 2, basis="conventional", gemm=None, bytes=None, shape=f"{gemm} triangular")


def _triton(call: Call) -> Work:
    """What the kernel declares comes first. Its IR still tells the precision."""
    launch = call.attributes
    if not (ir := launch.get("ir")):
        return unknown(reasons.UNKNOWN_OPERATOR)
    declared = launch.get("declared", {})
    flops = sum(each for name, each in declared.items() if name.startswith("flops"))
    try:
        products = _products(ir, launch["grid"], launch["scalars"])
    except CannotFollowError:
        if not flops:
            return unknown(reasons.LOOPS_ON_DATA)
        products = Products(re.findall(r"tt\.dot .*? : tensor<[\dx]+(b?f16|f8|i8)", ir))
    work = Work(flops or products.total(), "declared" if flops else "executed", bytes=declared.get("bytes"))
    if not products:
        return work if flops else work._replace(basis="exact", category="elementwise")
    kind = products.most_common(1)[0][0]
    precision = "fp8" if kind.startswith("f8") else _PRECISIONS.get(kind, "unknown")
    instructions = " ".join(launch["matrix_instructions"])
    if not instructions or (precision == "fp32" and "mfma" not in instructions):
        return work._replace(unit="cuda_core", precision="fp64" if precision == "fp64" else "fp32")
    if precision in ("fp8", "fp4") and not _NARROW.search(instructions):  # this GPU widens them first
        precision = "bf16" if "bf16" in instructions else "fp16"
    return work._replace(unit="tensor_core", precision=precision)


def _products(ir: str, grid: list[int], scalars: dict[str, Any]) -> Products:
    module = parsed(ir)
    if not module.multiplies:
        return Products()
    function, *others = (each for each in module.regions[0] if each.multiplies)
    if others or "public" not in function.text.partition("@")[0]:
        raise CannotFollowError  # it was not inlined
    names = function.operands
    by_position = list(scalars.values()) if len(scalars) == len(names) else [None] * len(names)
    values = {
        name: each if name.startswith("%arg") else scalars.get(name[1:])
        for name, each in zip(names, by_position, strict=True)
    }
    return Execution(grid, values).products(function)


add(Formula(_cublas, "matmul", needs_shapes=False, last_resort=True), CUBLAS_PRODUCT)
add(Formula(_triton, "matmul", needs_shapes=False, last_resort=True), f"{TRITON}*")
