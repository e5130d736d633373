"""FLOPs and FLOP/s from a GEMM's shape and a time, and whether a device can do that."""

import math
from typing import Any

from torchflops.analysis.devices.hardware import Hardware
from torchflops.analysis.formulas.products import epilogue_flops
from torchflops.analysis.formulas.work import Gemm
from torchflops.errors import TorchflopsError

_BOOST_MARGIN = 1.2
_CACHE_MARGIN = 4  # operands that sit in the cache arrive faster than memory's bandwidth
_ELEMENT_BYTES = {"fp64": 8, "fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "int8": 1}
_ASYNCHRONOUS = (
    "Most likely the timer saw only the asynchronous launch: call torch.cuda.synchronize() before each reading of "
    "the clock."
)


def calculate(
    gemm: Gemm, seconds: float, alpha: float, beta: float, hardware: Hardware | None, precision: str | None
) -> dict[str, Any]:
    if min(gemm) < 1 or max(gemm) >= 2**63:
        raise TorchflopsError("M, N, K and the batch must be positive 64-bit integers")
    if not (1e-15 < seconds < math.inf and math.isfinite(alpha + beta)):
        raise TorchflopsError("--seconds must be a positive number, and --alpha and --beta finite")
    epilogue = epilogue_flops(gemm.batch * gemm.m * gemm.n, alpha, beta)
    rate = (gemm.flops + epilogue) / seconds
    result: dict[str, Any] = gemm._asdict() | {
        "seconds": seconds,
        "flops": gemm.flops,
        "epilogue_flops": epilogue,
        "total_flops": gemm.flops + epilogue,
        "flops_per_second": rate,
        "tflops": rate / 1e12,
    }
    if not hardware:
        return result
    peak = hardware.best_peak(precision) if precision else max(hardware.tflops.values())
    if not peak:
        known = ", ".join(dict.fromkeys(each for _, each in hardware.tflops if "_" not in each))
        raise TorchflopsError(f"{hardware.model} has no known {precision} peak; it has {known}")
    share = rate / 1e12 / peak
    warning = _likely_cause(share, rate / 1e12, hardware, precision) or _too_much_traffic(
        gemm, seconds, hardware, precision
    )
    return result | {
        "hardware": hardware.model,
        "precision": precision,
        "peak_tflops": peak,
        "peak_pct": 100 * share,
        "plausible": not warning,
        "warning": warning,
    }


def _too_much_traffic(gemm: Gemm, seconds: float, hardware: Hardware, precision: str | None) -> str | None:
    elements = gemm.batch * ((gemm.m + gemm.n) * gemm.k + gemm.m * gemm.n)
    gbs = elements * _ELEMENT_BYTES.get(precision or "", 0.5) / seconds / 1e9
    if not (hardware.describes(gpu=True) and hardware.bandwidth_gbs) or gbs <= _CACHE_MARGIN * hardware.bandwidth_gbs:
        return None
    return (
        f"{hardware.model} cannot move the operands this fast: it would take {gbs:,.0f} GB/s, and it has "
        f"{hardware.bandwidth_gbs:,.0f}. {_ASYNCHRONOUS}"
    )


def _likely_cause(share: float, tflops: float, hardware: Hardware, precision: str | None) -> str | None:
    if share <= 1:
        return None
    if share <= _BOOST_MARGIN:
        cause = (
            "A card that boosts past its rated clock can do this; otherwise the timer missed part of an "
            "asynchronous launch."
        )
    else:
        cause = _ASYNCHRONOUS
        if precision == "fp32" and tflops <= (hardware.best_peak("tf32") or 0):
            cause += " Or the product ran as TF32 on tensor cores."
    return f"{hardware.model} cannot reach this rate: it is {share:.3g} times the dense peak. {cause}"
