"""What one thing that ran amounts to: its category, where it did its arithmetic, and how well that is known."""

import re
from typing import NamedTuple

from torchflops.analysis.devices.hardware import Device
from torchflops.analysis.devices.kernels import Kernel, classify, may_multiply, unit_and_precision
from torchflops.analysis.formulas import reasons
from torchflops.analysis.formulas.arguments import PRECISION_OF_DTYPE
from torchflops.analysis.formulas.work import Basis, Category, Work
from torchflops.analysis.join.counters import COUNTED_PAIRS, Reading
from torchflops.analysis.join.tables import Kind
from torchflops.markers import TRITON
from torchflops.names import Precision, Unit

_CPU_COPY = re.compile(r"aten::(copy_|to|_to_copy|clone|contiguous|cat|stack)$")
_CPU_REDUCTION = re.compile(r"norm|softmax|sum|mean|max|min$|loss|entropy|pool|sort|topk|::(var|std|all|any)$")


class Verdict(NamedTuple):
    category: Category
    unit: Unit
    precision: Precision = "unknown"
    basis: Basis = "exact"
    reason: str | None = None
    has_flops: bool = False


def traits_of(kind: Kind, name: str) -> Kernel:
    if kind == "kernel":
        return classify(name)
    return Kernel(name, "math") if kind == "cpu" else Kernel(name, "helper", "copies")


def judge(
    kind: Kind, kernel: Kernel, op: str | None, work: Work, obstacle: str | None, carrying: bool, device: Device
) -> Verdict:
    """`carrying`: of its operator's kernels, this is one that did the arithmetic."""
    if kind == "cpu":
        return _on_host(kernel.name, work, obstacle)
    if kind != "kernel":
        return Verdict("copies", "unknown")
    has_formula = work.category is not None
    category = work.category if has_formula and kernel.category != "collectives" else kernel.category
    assert category is not None
    if has_formula and carrying:
        reason = obstacle or work.reason
        if op and op.startswith(TRITON):  # its IR says what it multiplied, and only its name what for
            category = category if kernel.category == "other" else kernel.category
            reason = reason or (reasons.UNKNOWN_OPERATOR if not work.flops and may_multiply(kernel.name) else None)
        if not (work.flops or reason):
            return Verdict(category, "cuda_core", basis=work.basis)
    elif has_formula or kernel.role == "helper":
        return Verdict(category, "cuda_core" if kernel.role == "helper" else "unknown")
    elif kernel.role == "unknown" and op and op.startswith("aten::"):
        return Verdict(category, "unknown")  # or it would have had a formula, if only that of the unmodelled
    else:
        reason, work = obstacle or reasons.UNKNOWN_OPERATOR, Work()
    unit, precision = unit_and_precision(kernel, work, device.gpu)
    return Verdict(category, unit, precision, "unknown" if reason else work.basis, reason, not reason)


def _on_host(op: str, work: Work, obstacle: str | None) -> Verdict:
    if obstacle:
        return Verdict(work.category or "other", "unknown", basis="unknown", reason=obstacle)
    if work.category:
        precision = work.precision or PRECISION_OF_DTYPE.get(work.dtype, "unknown")
        return Verdict(work.category, "cpu", precision, work.basis, work.reason, work.flops > 0)
    if op.startswith("gloo:"):
        return Verdict("collectives", "cpu")
    if not op.startswith("aten::"):
        return Verdict("other", "cpu", basis="unknown", reason=reasons.UNKNOWN_OPERATOR)
    if _CPU_COPY.match(op):
        return Verdict("copies", "cpu")
    return Verdict(
        "reduction and norm" if _CPU_REDUCTION.search(op) else "elementwise" if work.bytes else "other", "cpu"
    )


def with_counters(verdict: Verdict, reading: Reading | None, modelled: bool) -> Verdict:
    """The counters name the unit, and stand in wherever there is no model count."""
    if not reading:
        return verdict
    if reading.is_partial or (verdict.unit == "tensor_core" and not reading.knows_tensor_use):
        return verdict if verdict.has_flops else verdict._replace(basis="unknown", reason=reasons.COUNTERS_LACKING)
    if reading.mostly_half:
        return (
            verdict
            if verdict.has_flops
            else Verdict(verdict.category, "cuda_core", "fp16", "unknown", reasons.HALF_ON_CUDA_CORES)
        )
    unit, precision = COUNTED_PAIRS[reading.flops.index(reading.largest)]
    if modelled and verdict.basis != "unknown":
        return verdict._replace(unit=unit, precision=precision) if verdict.has_flops and reading.largest else verdict
    if not reading.largest:
        return Verdict(verdict.category, "cuda_core", basis="counted")
    return Verdict(verdict.category, unit, precision, "counted", has_flops=True)
