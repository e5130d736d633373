"""FLOPs by unit and precision from Nsight Compute's hardware counters."""

import re
from math import prod
from typing import NamedTuple

from torchflops.columns import Array, Coded, apply
from torchflops.names import Precision, Unit
from torchflops.trace import Trace
from torchflops.trace.events import from_attributes

_TENSOR_OPERATIONS = re.compile(r"(sm__ops_path_tensor_src_(\w+?))(_dst_[a-z]+\d+)?\.sum$")
_INSTRUCTIONS = re.compile(r"smsp__sass_thread_inst_executed_op_([fdh])(add|mul|fma)(2?)_pred_on\.sum$")
# Some counters cover several formats. Turing has only the first of its three; Blackwell runs these at fp8's rate.
_TURINGS = "fp16_bf16_tf32"
_SHARED = {_TURINGS: "fp16", "fp4_fp6_fp8": "fp8", "fp4_fp6": "fp8"}
_LETTERS = {"f": "fp32", "d": "fp64", "h": "fp16"}
# The compiler also uses a half-precision FMA to load a constant, a few times in each thread.
_HALF_MOVES_PER_THREAD = 256
_CYCLES_OF_AN_FMA = 4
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
    is_partial: bool
    """A counter failed, or the tensor pipe did work that none counted."""
    knows_tensor_use: bool
    """Its counters show whether it used the tensor cores."""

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
    failed = any(value is None for name, value in counters.items() if "_ops_" in name or "_pred_on" in name)
    counters, half_fmas = {name: value for name, value in counters.items() if value is not None}, 0
    has_own_fp16 = any(re.search(r"_src_fp16(_dst_fp32)?\.", name) for name in counters)
    for metric, value in counters.items():
        if found := _TENSOR_OPERATIONS.match(metric):
            is_a_part = (found[3] and f"{found[1]}.sum" in counters) or (found[2] == _TURINGS and has_own_fp16)
            if (pair := ("tensor_core", _SHARED.get(found[2], found[2]))) in flops and not is_a_part:
                flops[pair] += int(value)
        elif found := _INSTRUCTIONS.match(metric):
            flops["cuda_core", _LETTERS[found[1]]] += int(value) * (1 + (found[2] == "fma")) * (1 + bool(found[3]))
            half_fmas += int(value) * (found[1] == "h")
    half = flops.pop(("cuda_core", "fp16"))
    threads = prod(map(int, re.findall(r"\d+", f"{grid} {block}")))
    mostly_half = half > max(*flops.values(), _HALF_MOVES_PER_THREAD * threads)
    used = _used_tensor_pipe(counters, half_fmas)
    counted = any(flops["tensor_core", each] for each in _TENSOR_PRECISIONS)
    is_partial, knows = failed or bool(used and not counted), counted or used is not None
    return Reading(tuple(flops.values()), counters.get("dram__bytes.sum"), mostly_half, is_partial, knows)


def _used_tensor_pipe(counters: dict[str, int], half_fmas: int) -> bool | None:
    """Some GPUs also send plain half-precision FMAs through it."""
    if (instructions := counters.get("sm__inst_executed_pipe_tensor.sum")) is not None:
        return instructions > counters.get("sm__inst_executed_pipe_tensor_op_hmma_type_hfma2.sum", half_fmas)
    cycles = counters.get("sm__pipe_tensor_cycles_active.sum")
    return None if cycles is None else cycles > _CYCLES_OF_AN_FMA * half_fmas
