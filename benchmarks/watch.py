"""How close `torchflops watch` comes to the known FLOPs of sustained GEMMs. Needs an idle GPU, Hopper or later.

python benchmarks/watch.py [--raw]     --raw adds GPM's compute metrics of a second of each case, and finer clocks
"""

import json
import re
import signal
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import pynvml
import torch
from timing import TORCHFLOPS

from torchflops import nvml
from torchflops.analysis.devices.choice import choose_hardware
from torchflops.watching.pipes import Pipes

N, SECONDS = 8192, 2.5
DTYPES = {
    "fp32": torch.float32,
    "fp64": torch.float64,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float8_e4m3fn,
}


def gemm(precision, fill=torch.randn):
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    a, b = (fill(N, N, device="cuda").to(DTYPES[precision]) for _ in range(2))
    if precision == "fp8":
        one = torch.ones((), device="cuda")
        return partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    return partial(torch.mm, a, b)


def sustained(call, seconds):
    """The FLOPs and the time of calls that are queued back to back."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        more = max(1, min(500, int(calls * min(0.5, seconds - elapsed) / elapsed)))
        for _ in range(more):
            call()
        torch.cuda.synchronize()
        calls += more
    return 2 * N**3 * calls, time.perf_counter() - start


def raw_metrics(device, found):
    """All that GPM has, to tell an error of the counters from one of the clock."""
    time.sleep(SECONDS - 1.2)
    pipes, clocks, start = Pipes(device), [], time.perf_counter()
    pipes.read()
    while time.perf_counter() - start < 1:
        clocks.append(device.sm_clock_mhz())
        time.sleep(0.005)
    pipes.read()
    found |= {"seconds": time.perf_counter() - start, "MHz": statistics.fmean(clocks)}
    found |= {"lowest MHz": min(clocks), "highest MHz": max(clocks)}
    for name, number in vars(pynvml).items():
        if name.startswith("NVML_GPM_METRIC_") and (
            number < 20 or re.search("_(SM|MMA|FP..|INTEGER).*CYCLES|MMA_", name)
        ):
            with suppress(pynvml.NVMLError):
                found[name.removeprefix("NVML_GPM_METRIC_")] = pipes.metric(number)


def measure(title, precision, call, device):
    sustained(call, 0.05)
    time.sleep(0.2)
    options = ["--gpu", device.uuid(), "--format", "json"]
    command = [TORCHFLOPS, "watch", *options, "--", "sh", "-c", "echo; exec sleep 60"]
    watch = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    watch.stdout.readline()
    raw = {}
    reader = threading.Thread(target=raw_metrics if "--raw" in sys.argv else None, args=(device, raw))
    reader.start()
    flops, seconds = sustained(call, SECONDS)
    reader.join()
    time.sleep(0.2)
    watch.send_signal(signal.SIGTERM)
    summary = json.loads(watch.communicate()[1])
    (gpu,) = summary["gpus"]
    figures, true = gpu["while_active"], flops / seconds / 1e12
    if precision in ("fp32", "fp64"):
        seen = figures[f"{precision}_tflops"]
    else:
        share = figures["tensor_peak_pct"]
        seen = share and share / 100 * choose_hardware(gpu["hardware"]).peak("tensor_core", precision)
    result = f"{seen:8.1f} {100 * (seen / true - 1):+6.1f}%" if seen else f"unknown: {summary['notes']}"
    print(f"{title:12} {true:8.1f} {result}  active {gpu['active_seconds']:.2f} of {seconds:.2f} s", flush=True)
    if raw:
        for values in (figures | {"energy_j": gpu["energy_j"], "run_s": summary["seconds"]}, raw):
            print("    " + ", ".join(f"{name} {value:.5g}" for name, value in values.items() if value is not None))
        print("   ", gpu["throttle"], summary["notes"])


with nvml.opened():
    device = nvml.by_uuid(str(torch.cuda.get_device_properties(0).uuid), "0")
    print(f"{device.name()}, driver {pynvml.nvmlSystemGetDriverVersion()}\n{'TFLOP/s':12} {'true':>8} {'watch':>8}")
    for precision in DTYPES:
        measure(precision, precision, gemm(precision), device)
    # Zeros draw little power, so the card does not throttle.
    measure("bf16, zeros", "bf16", gemm("bf16", torch.zeros), device)
