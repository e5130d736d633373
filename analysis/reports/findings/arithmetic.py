"""Products, convolutions and attention that could run faster."""

import re
from collections.abc import Iterator

import numpy as np

from torchflops.analysis.devices.hardware import Device
from torchflops.analysis.devices.kernels import is_amd, short_name
from torchflops.analysis.formulas.work import Gemm
from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.join.tiles import round_up
from torchflops.analysis.metrics.ledger import peak_pct, summed, tflops
from torchflops.analysis.reports.findings.finding import Circumstances, Finding, rate, took
from torchflops.columns import Array, Groups, apply

# Shares of the peak that large products and fused attention reach on an H100 or H200.
_GEMM_EFFICIENCY = 0.7
_ATTENTION_EFFICIENCY = 0.35
_SHORTEST_KERNEL_NS = 3000
_FEW_ROWS = 16
_UNALIGNED_KERNEL = re.compile(r"_align[124]\b|_align[124]_|aligna[248]_")
_TRANSPOSE = re.compile(r"n[chw]{3}To\w*N[chw]{3}|batched_transpose|transpose_[NC][NC]HW")
# What cuDNN's attention takes on Hopper, as a share of these kernels' time.
_OLDER_ATTENTION = {
    "FlashAttention-2": (re.compile(r"flash_(fwd|bwd\w*)_kernel<"), 0.6),
    "the memory-efficient back end": (re.compile(r"fmha_cutlass[FB]_b?f16"), 0.4),
}
_FILLS_THE_GPU = 0.05  # of the peak; below it, attention is bound by something else


def _tensor_peak(device: Device, *precisions: str) -> float:
    peaks = (device.hardware and device.hardware.peak("tensor_core", each) for each in precisions)
    return next((peak for peak in peaks if peak), 0.0)


def _saving_ns(rows: Ledger, tflops: Array) -> float:
    """What the rows would gain at these rates, unless memory or the cost of a launch holds them back."""
    fastest = np.maximum(rows.streaming_ns, _SHORTEST_KERNEL_NS * rows.launches)
    then = np.maximum(rows.flops.astype(float) / np.maximum(tflops, 1e-9) / 1e3, fastest)
    return float(np.maximum(rows.duration_ns - then, 0).sum())


def _is_matrix_vector(gemm: Gemm | None) -> bool:
    return gemm is not None and min(gemm.m, gemm.n) <= _FEW_ROWS


def float32(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    peak = gpu.device.map(lambda device: _tensor_peak(device, "tf32", "bf16", "fp16")).array(float)
    slow = gpu.unit.isin("cuda_core") & gpu.dtype.isin("float32") & (gpu.math_ns > 0) & (peak > 0)
    slow &= (
        gpu.category.isin("matmul", "convolution") & gpu.math_attention.isin(None) & ~gpu.gemm.test(_is_matrix_vector)
    )
    slow &= ~gpu.kernel.test(re.compile("depthwise|c1_k1|shmem_tiling|RNN_").search, among=slow)
    if len(rows := gpu[slow]):
        if _tensor_peak(rows.device.at(0), "tf32"):
            lines = {
                "matmul": 'torch.set_float32_matmul_precision("high")',
                "convolution": "torch.backends.cudnn.allow_tf32 = True",
            }
            change = " and ".join(lines[each] for each in rows.category.distinct().values)
            change += (
                ". TF32 keeps 10 bits of mantissa: a relative error near 3e-4, from 1e-6. bf16 autocast is faster "
                "still, near 3e-3."
            )
        else:
            change = (
                'with torch.autocast("cuda", torch.float16): ... This costs accuracy: a relative error near 4e-4, '
                "from 1e-6."
            )
        yield Finding(
            "fp32_on_cuda_cores",
            "float32 runs on CUDA cores, not on the tensor cores",
            f"{took(rows, run)} at {rate(rows)}; the tensor cores' peak is {peak[slow].max():,.0f}.",
            change,
            _saving_ns(rows, peak[slow] * _GEMM_EFFICIENCY),
            rows,
        )


def _odd_dimension(gemm: Gemm | None, layout: str | None, kernel: str, precision: str) -> tuple[str, int] | None:
    """The largest dimension that is contiguous in some operand and not a multiple of 16 bytes."""
    multiple = {"fp16": 8, "bf16": 8, "tf32": 4}.get(precision)
    if not (gemm and multiple and layout and _UNALIGNED_KERNEL.search(kernel)):
        return None
    contiguous = {"n", "m" if layout[0] == "t" else "k", "k" if layout[1] == "t" else "n"}
    odd = [(name.upper(), size) for name in sorted(contiguous) if (size := getattr(gemm, name)) % multiple]
    return max(odd, key=lambda each: each[1], default=None)


def misaligned(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    odd = apply(_odd_dimension, gpu.gemm, gpu.layout, gpu.kernel, gpu.precision)
    affected = odd.test(bool) & (gpu.rated_ns > 0)
    gpu, odd = gpu[affected], odd[affected]
    for group in Groups.of(odd.map(lambda each: each and each[1]).distinct()).rows():
        rows = gpu[group]
        worst = int(np.argmax(rows.duration_ns))
        name, size = odd[group].at(worst) or ("", 0)
        multiple = 64 if size > 512 else 8
        yield Finding(
            "misaligned",
            f"A dimension of {size} picked a slow kernel",
            f"{name} = {size} in {rows.shape.at(worst)} ran {short_name(rows.kernel.at(worst))}; such products took "
            f"{run.time(rows.duration_ns.sum())}{run.each_step} at {rate(rows)}.",
            f"Pad {size} to {round_up(size, multiple)}, and any other dimension to a multiple of 8.",
            _saving_ns(rows, rows.peak.array(float) * _GEMM_EFFICIENCY),
            rows,
        )


def math_attention(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    if len(rows := gpu[~gpu.math_attention.isin(None, "float64")]):
        # Fused float32 attention takes three TF32 passes.
        peak = apply(
            lambda device, dtype: (
                _tensor_peak(device, "tf32") / 3 if dtype == "float32" else _tensor_peak(device, "bf16", "fp16")
            ),
            rows.device,
            rows.math_attention,
        ).array(float)
        fused_ns = (rows.flops.astype(float) / np.where(peak > 0, peak * _ATTENTION_EFFICIENCY * 1e3, np.inf)).sum()
        unfused_ns = rows.duration_ns.sum() - (rows.math_ns * (peak == 0)).sum()
        yield Finding(
            "math_attention",
            "Attention runs on the math back end",
            f"{took(rows, run)}, and stored every score.",
            "Call it under torch.nn.attention.sdpa_kernel(SDPBackend.FLASH_ATTENTION); its warnings name what rules "
            "the fused kernel out.",
            float(unfused_ns - fused_ns),
            rows,
        )


def transposes(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    if len(rows := gpu[gpu.kernel.test(_TRANSPOSE.search, among=gpu.category.isin("convolution"))]):
        yield Finding(
            "layout_transposes",
            "Tensors are transposed around convolutions",
            f"{took(rows, run, 'layout kernel')}.",
            "model.to(memory_format=torch.channels_last), and the same for its input.",
            float(rows.duration_ns.sum()),
            rows,
        )


def matrix_vector(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    if len(rows := gpu[gpu.gemm.test(_is_matrix_vector) & (gpu.memory_ns > 0)]):
        yield Finding(
            "bandwidth_bound",
            "Matrix-vector work is bound by memory bandwidth, which no tensor core will help",
            f"Products with at most {_FEW_ROWS} rows took {run.time(rows.duration_ns.sum())}{run.each_step} at "
            f"{rows.bytes.sum() / rows.duration_ns.sum():,.0f} GB/s and {rate(rows)}.",
            "Double the batch, so that each weight that is read serves twice the rows, or store narrower weights.",
            float(rows.duration_ns.sum()) / 2,
            rows,
        )


def slow_attention(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    def has_newer(device: Device) -> bool:
        return not is_amd(device.gpu) and bool(
            re.match(r"(9|10)\.", (device.gpu and device.gpu.compute_capability) or "")
        )

    for name, (pattern, share) in _OLDER_ATTENTION.items():
        older = gpu.kernel.test(pattern.search, among=gpu.ideal_ns > _FILLS_THE_GPU * gpu.duration_ns)
        if len(rows := gpu[older & gpu.device.test(has_newer)]):
            yield Finding(
                "slow_attention",
                f"Attention runs on {name}, which was written for older GPUs",
                f"{took(rows, run)} at {rate(rows)}.",
                "Call scaled_dot_product_attention under torch.nn.attention.sdpa_kernel(SDPBackend.CUDNN_ATTENTION)"
                + (
                    "."
                    if rows.op.test(lambda op: op and op.startswith("aten::")).all()
                    else ", or use a later FlashAttention."
                ),
                float(rows.duration_ns.sum()) * (1 - share),
                rows,
            )


def clock(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    if len(rows := gpu[gpu.clock_ns > 0]) and run.sm_clock_mhz:
        remedies = {
            "power": "Raise the power limit with nvidia-smi -pl, if it is below the card's highest; otherwise this is "
            "what the card sustains.",
            "thermal": "Check the GPU's cooling.",
            "clock": "Lift the clock setting with nvidia-smi -rgc and -rac.",
        }
        yield Finding(
            "clock_held_down",
            f"The clock is held down ({run.throttle})",
            f"It averaged {run.sm_clock_mhz:,.0f} MHz, below what the peak assumes.",
            " ".join(text for cause, text in remedies.items() if cause in (run.throttle or ""))
            or "See the cause with nvidia-smi -q -d PERFORMANCE.",
            float(rows.clock_ns.sum()),
            rows,
            rows.clock_ns,
        )


def above_peak(ledger: Ledger, run: Circumstances) -> Iterator[Finding]:
    hfu_pct, rows = run.hfu_pct, ledger[ledger.ideal_ns > ledger.rated_ns]
    table = summed(ledger[ledger.rated_ns > 0], "op", "shape", "unit", "precision")
    if len(table) and (share := np.nan_to_num(peak_pct(table))).max() > 100:
        worst = int(np.argmax(share))
        evidence = (
            f"{table.op.at(worst) or 'A kernel'} {table.shape.at(worst) or ''} ran at {tflops(table)[worst]:,.1f} "
            f"TFLOP/s, {share[worst]:.0f}% of the {table.precision.at(worst)} peak; its count is "
            f"{table.basis.at(worst)}."
        )
    elif (hfu_pct or 0) > 100:
        evidence = f"A step ran at {hfu_pct:.0f}% of MFU's reference peak, as it can in a precision with a higher one."
    else:
        return
    yield Finding(
        "above_peak",
        "A rate is above the device's peak",
        evidence,
        "Check for a clock above the rated boost, a Winograd or FFT convolution (fewer multiplies than counted), "
        "a wrong --hardware or --capture, or a wrong declared count.",
        0.0,
        rows,
    )
