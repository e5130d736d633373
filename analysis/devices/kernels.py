"""Reads a kernel's name by the rules in data/kernels.toml."""

import re
import tomllib
from functools import cache
from typing import Any, Literal, NamedTuple

from torchflops.analysis.data import DATA
from torchflops.analysis.devices.patterns import Patterns
from torchflops.analysis.formulas.arguments import PRECISION_OF_DTYPE
from torchflops.analysis.formulas.work import Category, Work
from torchflops.names import Precision, Unit
from torchflops.trace.metadata import Gpu

_MAX_NAME = 3000  # a name says what it is early; this bounds the time that the patterns take
_RETURN_TYPE = re.compile(r"^(void |std::enable_if<.*?>::type )")
_MANGLED = re.compile(r"_ZN?")
_MANGLED_LENGTH = re.compile(r"L?(\d{1,4})")
_SUFFIX = re.compile(r"(\.kd| \[clone \.kd\]|_0d1d?2[\ddec]*)$")  # ROCm's descriptor; old Triton's argument hints
_SEARCHES = {
    "kernel": "(^|::)({})$",
    "family": "(?i)^({})",
    "function": "(?i){}",
    "template": "^({})",
    "anywhere": "(?i){}",
}
_ONLY_UNIT: dict[str, Unit] = {"fp32": "cuda_core", "tf32": "tensor_core", "fp8": "tensor_core", "fp4": "tensor_core"}


class Kernel(NamedTuple):
    """What a kernel's name says of it."""

    name: str
    role: Literal["math", "helper", "unknown"] = "unknown"
    category: Category = "other"
    unit: Literal["tensor_core", "cuda_core", "by_dtype"] | None = None
    precision: Precision | None = None
    gradient: Literal["input", "weight"] | None = None
    has_one_precision: bool = False


@cache
def rules() -> dict[str, Any]:
    return tomllib.loads((DATA / "kernels.toml").read_text("utf-8"))


def may_multiply(name: str) -> bool:
    """Whether the name of a kernel without a dot suggests products by other means, as in a matrix-vector sum."""
    words = rules()["arithmetic_words"] + "| decode | recurrent | router | selective | ssm"
    return (role := classify(name).role) == "math" or (role == "unknown" and bool(re.search(words, name, re.X | re.I)))


def signature(name: str) -> str:
    """The name without its return type and parameter list."""
    name = _RETURN_TYPE.sub("", name[:_MAX_NAME].replace("(anonymous namespace)::", "").replace("<unnamed>::", ""))
    end = name.find("(")
    while end >= 0 and name.count("<", 0, end) > name.count(">", 0, end):
        end = name.find("(", end + 1)
    return name[:end] if end >= 0 else name


def short_name(name: str) -> str:
    """The part of a C++ kernel name that tells it from others."""
    function, _, arguments = signature(name).partition("<")
    function = function.rpartition("::")[2]
    if function.lower() in ("kernel", "kernel2", "device_kernel") and re.match(r"[A-Za-z_:\d]{12}", arguments):
        return short_name(arguments.removesuffix(">"))
    telling = re.search(r"\w*(Functor|_kernel_cuda|KernelImpl|_kernel_impl|Ops)\w*", arguments)
    return f"{function}<{telling[0]}>" if telling else function or name


def _function(whole: str) -> str:
    """The qualified name in a signature, without template arguments. Profilers leave some names mangled."""
    if not (start := _MANGLED.match(whole)):
        return _SUFFIX.sub("", whole.partition("<")[0])
    parts: list[str] = []
    end = start.end()
    while (length := _MANGLED_LENGTH.match(whole, end)) and (start[0] == "_ZN" or not parts):
        end = length.end() + int(length[1])
        parts.append(whole[length.end() : end])
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or whole


@cache
def _patterns(*kinds: str) -> Patterns[tuple[int, str]]:
    """By the number of their rule, and their kind."""
    numbered = enumerate(rules()["kernels"])
    return Patterns(
        {
            (number, kind): _SEARCHES[kind].format(rule[kind])
            for number, rule in numbered
            for kind in kinds
            if kind in rule
        }
    )


@cache
def _is_excepted(function: str, word: str | None) -> bool:
    """From a family of helpers."""
    if word and word in function.lower():
        return True
    return bool(re.search(rules()["arithmetic_words"], function, re.VERBOSE | re.IGNORECASE | re.ASCII))


def _rule(whole: str) -> dict[str, Any]:
    """The first rule that matches a signature, or an empty one."""
    function = _function(whole)
    found = _patterns("kernel", "family", "function").matching(function)
    for number, kind in sorted(found + _patterns("template", "anywhere").matching(whole)):
        rule = rules()["kernels"][number]
        if kind != "family" or not _is_excepted(function, rule.get("unless")):
            return rule
    return {}


@cache
def classify(name: str) -> Kernel:
    if not (rule := _rule(whole := signature(name))):
        return Kernel(name)
    if rule["role"] != "math":
        return Kernel(name, rule["role"], rule["category"])
    return Kernel(
        name,
        "math",
        rule.get("category") or _first_match("categories", whole) or "matmul",
        rule.get("unit"),
        rule.get("precision") or _first_match("precisions", whole, rule.get("among")),
        _first_match("gradients", whole),
        "precision" in rule,
    )


@cache
def _table(table: str) -> Patterns[str]:
    return Patterns(rules()[table])


def _first_match(table: str, text: str, among: list[str] | None = None) -> Any:
    found = _table(table).matching(text)
    return next((key for key in (found if among is None else among) if key in found), None)


def unit_and_precision(kernel: Kernel, work: Work, gpu: Gpu | None) -> tuple[Unit, Precision]:
    """Where a kernel that does arithmetic did it. The name comes first; the operator fills what that leaves open."""
    if kernel.unit in ("tensor_core", "cuda_core") and kernel.has_one_precision and kernel.precision:
        return kernel.unit, kernel.precision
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
