"""FLOPs by unit and precision from Nsight Compute's hardware counters."""

import re
from math import prod
from typing import NamedTuple

from torchflops.columns import Array, Coded, apply
from torchflops.names import Precision, Unit
from torchflops.trace import Trace
from torchflops.trace.events import from_attributes

_TENSOR_OPERATIONS = re.compile(r"sm__ops_path_tensor_src_(fp64|tf32|fp16|bf16|fp8|fp4|int8)(?:_dst_\w+)?\.sum$")
_INSTRUCTIONS = re.compile(r"smsp__sass_thread_inst_executed_op_([fdh])(add|mul|fma)_pred_on\.sum$")
_LETTERS = {"f": "fp32", "d": "fp64", "h": "fp16"}
# The compiler also uses a half-precision FMA to load a constant, a few times in each thread.
_HALF_MOVES_PER_THREAD = 256
_TENSOR_PRECISIONS: tuple[Precision, ...] = ("fp64", "tf32", "fp16", "bf16", "fp8", "fp4", "int8")
COUNTED_PAIRS: tuple[tuple[Unit, Precision], ...] = (
    *(("tensor_core", each) for each in _TENSOR_PRECISIONS),
    ("cuda_core", "fp64"),
    ("cuda_core", "fp32"),
)


class Reading(NamedTuple):
    flops: tuple[int, ...]
    """One for each of COUNTED_PAIRS."""
    dram_bytes: int | None
    mostly_half: bool

    @property
    def largest(self) -> int:
        return max(self.flops)


def readings(trace: Trace, rows: Array) -> Coded[Reading | None]:
    if not trace.metadata.observed.counters:
        return Coded.full(len(rows), None)
    return apply(_reading, trace.events.attributes[rows], trace.events.grid[rows], trace.events.block[rows])


def _reading(attributes: str | None, grid: str | None, block: str | None) -> Reading | None:
    if not (counters := from_attributes(attributes).get("counters")):
        return None
    flops: dict[tuple[str, str], int] = dict.fromkeys((*COUNTED_PAIRS, ("cuda_core", "fp16")), 0)
    for metric, value in counters.items():
        if (found := _TENSOR_OPERATIONS.match(metric)) and "sparsity" not in metric:
            total = counters.get(f"sm__ops_path_tensor_src_{found[1]}.sum")  # holds every accumulator's
            flops["tensor_core", found[1]] = int(flops["tensor_core", found[1]] + value if total is None else total)
        elif found := _INSTRUCTIONS.match(metric):
            flops["cuda_core", _LETTERS[found[1]]] += int(value) * (2 if found[2] == "fma" else 1)
    half = flops.pop(("cuda_core", "fp16"))
    threads = prod(map(int, re.findall(r"\d+", f"{grid} {block}")))
    mostly_half = half > max(*flops.values(), _HALF_MOVES_PER_THREAD * threads)
    return Reading(tuple(flops.values()), counters.get("dram__bytes.sum"), mostly_half)
