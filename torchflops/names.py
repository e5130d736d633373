"""The fixed names that users type: precisions, units, views and plots."""

from torchflops.errors import TorchflopsError

PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp4", "int8")
UNITS = ("tensor_core", "cuda_core", "cpu")
UNIT_TITLES = {"tensor_core": "tensor core", "cuda_core": "CUDA core", "cpu": "CPU", "unknown": "unknown"}
VIEWS = (
    *("precision", "op", "shape", "kernel", "launch", "label", "module", "step", "rank"),
    *("category", "phase", "gap", "counters", "bench"),
)
PLOTS = ("roofline", "sizes", "units", "threads", "time")

_ALIASES = {
    "float64": "fp64",
    "double": "fp64",
    "float32": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
}


def check_precision(name: str) -> str:
    plain = str(name).strip().lower().removeprefix("torch.")
    if (precision := _ALIASES.get(plain, plain)) not in PRECISIONS:
        raise TorchflopsError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")
    return precision


def check_view(name: str) -> str:
    if name not in VIEWS:
        raise TorchflopsError(f"unknown view {name!r}; choose from {', '.join(VIEWS)}")
    return name


def check_unit(name: str) -> str:
    if (unit := "_".join(name.lower().replace("-", " ").split()).removesuffix("s")) not in UNITS:
        raise TorchflopsError(f"unknown unit {name!r}; choose from {', '.join(UNITS)}")
    return unit
