"""`record` beside torch.profiler with the same options, on a small training loop: while running, and to a report."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, RUNS = 140, 9


def training_step():
    import torch
    from torch import nn

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(16))).to(device)
    optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(16, 64, device=device)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(20):
        step()
    return step


def measure(tool):
    import torch

    import torchflops

    step = training_step()
    all_threads = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    with tempfile.TemporaryDirectory() as folder:
        stock = torch.profiler.profile(record_shapes=True, with_flops=True, experimental_config=all_threads)
        with torchflops.record(Path(folder, "run.parquet"), max_ops=10**6) if tool == "record" else stock as recording:
            start = time.perf_counter()
            for _ in range(STEPS):
                step()
            end = time.perf_counter()
        repr(torchflops.analyze(recording.path)) if tool == "record" else stock.key_averages()
        print(end - start, time.perf_counter() - end, 0 if tool == "record" else len(stock.events()))


def compare():
    tools = ("record", "torch.profiler")
    runs = [
        [
            subprocess.run([sys.executable, __file__, tool], check=True, capture_output=True).stdout.split()
            for tool in tools
        ]
        for _ in range(RUNS)
    ]
    (running, reporting, _), (stock_running, stock_reporting, events) = (
        [statistics.median(map(float, column)) for column in zip(*tool, strict=True)]
        for tool in zip(*runs, strict=True)
    )
    print(f"while running: {running:.3f} s against {stock_running:.3f} s ({100 * (running / stock_running - 1):+.1f}%)")
    print(
        f"to a report on {events:,.0f} events: {reporting:.2f} s against {stock_reporting:.2f} s "
        f"({stock_reporting / reporting:.1f}x)"
    )


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else compare()
