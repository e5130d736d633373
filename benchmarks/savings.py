"""On a GPU: applies findings, and prints the saving that each predicted beside the one measured, for one step."""

import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchflops

SKIP, STEPS = 150, 5


def rand(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def fp32_on_cuda_cores(applied):
    torch.set_float32_matmul_precision("high" if applied else "highest")
    model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda()
    x = rand(8192, 1024, dtype=torch.float32)
    return lambda: model(x).sum().backward()


def misaligned(applied):
    x, weight = rand(8192, 768), rand(50304 if applied else 50257, 768)
    return lambda: F.linear(x, weight)


def math_attention(applied):
    torch.set_float32_matmul_precision("highest")  # the math back end multiplies in float32
    q, k, v = (rand(4, 16, 2048, 128).requires_grad_() for _ in range(3))
    backend = sdpa_kernel(SDPBackend.FLASH_ATTENTION if applied else SDPBackend.MATH)
    return backend(lambda: F.scaled_dot_product_attention(q, k, v).sum().backward())


def layout_transposes(applied):
    layout = torch.channels_last if applied else torch.contiguous_format
    model = nn.Sequential(*(nn.Conv2d(128, 128, 3, padding=1, bias=False) for _ in range(4)))
    model, x = model.to("cuda", torch.bfloat16, memory_format=layout), rand(128, 128, 56, 56).to(memory_format=layout)
    return lambda: model(x)


def idle(applied):
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(100))).cuda().bfloat16(), rand(64, 256)
    step = torch.no_grad()(lambda: model(x))
    if not applied:
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda: (graph.replay(), step)  # `step` keeps the graph's tensors alive


def microseconds(step, calls=100):
    for _ in range(3):
        step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls * 1e6


CASES = (idle, fp32_on_cuda_cores, misaligned, math_attention, layout_transposes)
# All timing comes first: a profiler can slow a process even after it stops.
times = {case: (microseconds(case(False)), microseconds(case(True))) for case in CASES}
for case, (before, after) in times.items():
    step = case(False)
    with tempfile.TemporaryDirectory() as folder:
        with torchflops.record(Path(folder, "run.parquet"), skip=SKIP, steps=STEPS) as recording:
            for _ in range(SKIP + STEPS):
                step()
                recording.step()
        report = torchflops.analyze(recording.path)
    predicted = {each["kind"]: each["estimated_saving_us"] for each in report.findings}
    recorded = report.summary["steps"]["unprofiled_step_us"] or report.summary["steps"]["step_us"]
    print(
        f"{case.__name__}: a step took {before:.0f} us, and {recorded:.0f} under "
        f"record; predicted saving {predicted[case.__name__] / STEPS:.0f}, measured {before - after:.0f}"
    )
