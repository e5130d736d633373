"""Reads a kernel's name by the rules in data/kernels.toml."""

import re
import tomllib
from functools import cache
from typing import Any, Literal, NamedTuple

from torchflops.analysis.data import DATA
from torchflops.analysis.formulas.arguments import PRECISION_OF_DTYPE
from torchflops.analysis.formulas.work import Category, Work
from torchflops.names import Precision, Unit
from torchflops.trace.metadata import Gpu

_MAX_NAME = 3000  # a name says what it is early; this bounds the time that the patterns take
_RETURN_TYPE = re.compile(r"^(void |std::enable_if<.*?>::type )")
_CONVOLUTION = re.compile(r"conv|cudnn|fprop|[dw]grad|igemm_", re.I)
_ONLY_UNIT: dict[str, Unit] = {"fp32": "cuda_core", "tf32": "tensor_core", "fp8": "tensor_core", "fp4": "tensor_core"}


class Kernel(NamedTuple):
    """What a kernel's name says of it."""

    name: str
    role: Literal["math", "helper", "unknown"] = "unknown"
    category: Category = "other"
    unit: Literal["tensor_core", "cuda_core", "by_dtype"] | None = None
    precision: Precision | None = None
    gradient: Literal["input", "weight"] | None = None


@cache
def rules() -> dict[str, Any]:
    return tomllib.loads((DATA / "kernels.toml").read_text())


def signature(name: str) -> str:
    """The name without its return type and parameter list."""
    name = _RETURN_TYPE.sub("", name[:_MAX_NAME].replace("(anonymous namespace)::", "").replace("<unnamed>::", ""))
    depth = 0
    for bracket in re.finditer(r"[<>(]", name):
        depth += {"<": 1, ">": -1, "(": 0}[bracket[0]]
        if bracket[0] == "(" and depth <= 0:
            return name[: bracket.start()]
    return name


def short_name(name: str) -> str:
    """The part of a C++ kernel name that tells it from others."""
    function, _, arguments = signature(name).partition("<")
    function = function.rpartition("::")[2]
    if function.lower() in ("kernel", "kernel2", "device_kernel") and re.match(r"[A-Za-z_:\d]{12}", arguments):
        return short_name(arguments.removesuffix(">"))
    telling = re.search(r"\w*(Functor|_kernel_cuda|KernelImpl|_kernel_impl|Ops)\w*", arguments)
    return f"{function}<{telling[0]}>" if telling else function or name


@cache
def classify(name: str) -> Kernel:
    whole = signature(name)
    places = {"function": whole.partition("<")[0], "anywhere": whole}
    for rule in rules()["kernels"]:
        if any(place in rule and re.search(rule[place], text, re.I) for place, text in places.items()):
            break
    else:
        return Kernel(name)
    if rule["role"] != "math":
        return Kernel(name, rule["role"], rule["category"])
    return Kernel(
        name,
        "math",
        rule.get("category") or ("convolution" if _CONVOLUTION.search(whole) else "matmul"),
        rule.get("unit"),
        None if rule.get("precision") == "inputs" else _first_match("precisions", whole),
        _first_match("gradients", whole),
    )


def _first_match(table: str, text: str) -> Any:
    return next((key for key, pattern in rules()[table].items() if re.search(pattern, text)), None)


def unit_and_precision(kernel: Kernel, work: Work, gpu: Gpu | None) -> tuple[Unit, Precision]:
    """Where a kernel that does arithmetic did it. The name comes first; the operator fills what that leaves open."""
    inputs = PRECISION_OF_DTYPE.get(work.dtype, "unknown")
    amd = is_amd(gpu) or kernel.name.startswith(("Cijk_", "Custom_Cijk_"))
    if kernel.unit == "tensor_core":
        # Under an integer or 16-bit operator, a type in the name may be the output's or the packed weights'.
        named = kernel.precision if inputs in ("fp32", "unknown") or work.category == "other" else None
        precision = named or work.precision or inputs
        if precision == "fp64" and _major_version(gpu) in range(1, 8):  # cuSOLVER has one name for every generation
            return "cuda_core", precision
        return "tensor_core", "tf32" if precision == "fp32" and not amd else precision
    if kernel.unit == "cuda_core":
        precision = inputs if inputs in ("fp64", "fp32") else kernel.precision or work.precision or inputs
        widened = precision in ("fp16", "bf16") and not re.search(r"_h(gemm|cudnn)", kernel.name)
        return "cuda_core", "fp32" if widened else precision
    if work.precision:
        return work.unit or ("unknown" if amd else _ONLY_UNIT.get(work.precision, "unknown")), work.precision
    if kernel.unit == "by_dtype" and inputs in ("fp16", "bf16", "fp8", "fp4", "int8") and _major_version(gpu) >= 8:
        return "tensor_core", inputs
    return "unknown", inputs if inputs == "fp64" else "unknown"


def is_amd(gpu: Gpu | None) -> bool:
    """ROCm may report no name at all."""
    return gpu is not None and (not gpu.name or "AMD" in gpu.name or "Radeon" in gpu.name)


def _major_version(gpu: Gpu | None) -> int:
    major = ((gpu and gpu.compute_capability) or "").partition(".")[0]
    return int(major) if major.isdecimal() else 0
