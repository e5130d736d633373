"""Profiler labels that carry our own events. The name holds everything, so they survive a stock JSON export."""

import json
from typing import Any
from urllib.parse import quote, unquote

PREFIX = "torchflops:"
CUBLAS_MARK, CUBLAS_PRODUCT = "cudaGetErrorName", "cublas::matmul"
WHOLE_GRAPH = "CUDA graph"
BLAS, COUNTED = "blas::", "counted::"
TRITON = "triton_kernel::"
INDUCTORS_OWN = tuple(f"triton_{kind}_" for kind in ("poi", "red", "per", "spl", "for", "tem", "mix", "unk"))
CPP_WRAPPER = "Inductor's C++ wrapper"
# Made once, since every step encodes a few markers.
_compact = json.JSONEncoder(separators=(",", ":")).encode
_QUOTED = [quote(chr(code), safe=",:[]{}") for code in range(128)]


def encode(category: str, name: str, /, **attributes: Any) -> str:
    return PREFIX + _compact([category, name, attributes]).translate(_QUOTED)


def decode(label: str) -> tuple[str, str, dict[str, Any]] | None:
    """The category, name and attributes of a marker; None for any other label."""
    if not label.startswith(f"{PREFIX}[%22"):
        return None
    try:
        category, name, attributes = json.loads(unquote(label.removeprefix(PREFIX)))
        return str(category), str(name), dict(attributes)
    except (ValueError, TypeError):
        return None
