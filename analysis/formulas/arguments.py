"""An operator's recorded arguments, as the values that a formula takes."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, NoReturn

import msgspec

from torchflops.names import Precision

# Kineto's C++ name: torch's name, bytes an element, and the format that its multiplies use.
_DTYPES: dict[str, tuple[str, int, Precision]] = {
    "double": ("float64", 8, "fp64"),
    "float": ("float32", 4, "fp32"),
    "c10::Half": ("float16", 2, "fp16"),
    "c10::BFloat16": ("bfloat16", 2, "bf16"),
    "c10::complex<double>": ("complex128", 16, "fp64"),
    "c10::complex<float>": ("complex64", 8, "fp32"),
    "c10::complex<c10::Half>": ("complex32", 4, "fp16"),
    **{f"c10::Float8_{kind}": (f"float8_{kind}", 1, "fp8") for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    "c10::Float8_e8m0fnu": ("float8_e8m0fnu", 1, "unknown"),
    "c10::Float4_e2m1fn_x2": ("float4_e2m1fn_x2", 1, "fp4"),
    "signed char": ("int8", 1, "int8"),
    "unsigned char": ("uint8", 1, "int8"),
    "bool": ("bool", 1, "unknown"),
    **dict.fromkeys(("short", "short int"), ("int16", 2, "unknown")),
    "int": ("int32", 4, "unknown"),
    **dict.fromkeys(("long", "long int", "long long", "__int64"), ("int64", 8, "unknown")),
}
_SIZES = {name: size for name, size, _ in _DTYPES.values()}
PRECISION_OF_DTYPE: dict[str | None, Precision] = {name: precision for name, _, precision in _DTYPES.values()}
_NOT_TENSORS = {"Scalar", "ScalarList", "GenericList", "Int", "Bool", "Double"}


class Tensor(NamedTuple):
    """What a trace knows of a tensor. `strides` is None in old traces, and empty for a sparse tensor."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None
    data: tuple[int, ...] | None = None
    """Where `record` read them: its values, or of a mask how many of how many pairs it keeps."""

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return _SIZES.get(self.dtype, 0)

    @property
    def nbytes(self) -> int:
        """A broadcast dimension takes no memory."""
        if self.strides and 0 in self.strides:
            return self.itemsize * prod(size for size, stride in zip(self.shape, self.strides, strict=False) if stride)
        return self.itemsize * prod(self.shape)

    @property
    def real_multiplies(self) -> int:
        return 4 if self.dtype.startswith("complex") else 1


class NotRecordedError(Exception):
    """A formula needed a scalar argument that the trace lacks."""


class _NotRecorded:
    def _refuse(self, *_: object) -> NoReturn:
        raise NotRecordedError

    __bool__ = __iter__ = __index__ = __getitem__ = __lt__ = __gt__ = __ge__ = __le__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = _refuse


NOT_RECORDED = _NotRecorded()


def parse_arguments(dims: str, types: str | None, values: str | None, strides: str | None) -> list[Any]:
    """Tensors, lists of tensors, numbers, lists of numbers, and None for what was not given."""
    shapes = _decoded(dims)
    absent = [None] * len(shapes)
    return list(
        map(_argument, shapes, _decoded(types) or absent, _decoded(values) or absent, _decoded(strides) or absent)
    )


def itemsize_of(cpp_type: str) -> int:
    return _DTYPES[cpp_type][1] if cpp_type in _DTYPES else 0


def tensors_in(arguments: list[Any]) -> list[Tensor]:
    return [argument for argument in arguments if isinstance(argument, Tensor)]


@lru_cache(maxsize=4096)
def _decoded(text: str | None) -> Any:
    return msgspec.json.decode(text) if text else None


def _argument(shape: Any, kind: str | None, value: str | None, strides: Any) -> Any:
    if kind in _NOT_TENSORS:
        return NOT_RECORDED if value is None else _scalar(value)
    if kind == "TensorList":
        return [_tensor(each, "unknown", None) for each in shape]
    if kind or shape:
        return _tensor(shape, _DTYPES[kind][0] if kind in _DTYPES else kind or "unknown", strides)
    return None


def _tensor(shape: Any, dtype: str, strides: Any) -> Tensor:
    if not all(type(size) is int and 0 <= size < 2**63 for size in shape) or len(shape) > 64:
        raise ValueError("not a shape")
    return Tensor(tuple(shape), dtype, None if strides is None else tuple(strides))


@lru_cache(maxsize=4096)
def _scalar(text: str) -> Any:
    if text.startswith("["):
        return [_scalar(each.strip()) for each in text[1:-1].split(",") if each.strip()]
    if text in ("True", "False"):
        return text == "True"
    if text.removeprefix("-").isdecimal():
        return int(text)
    try:
        return complex(text) if "j" in text else float(text)
    except ValueError:
        return NOT_RECORDED
