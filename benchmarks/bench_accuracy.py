"""On a GPU: `bench`'s durations at n = 4096 beside a second run's and Nsight Compute's, in the same cache state."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import torchflops
from torchflops.benchmark import gemm, plan
from torchflops.trace.metadata import BenchCase

CALLS = 5

if sys.argv[1:] == ["--under-ncu"]:
    for precision in plan.PRECISIONS:
        case = BenchCase(
            device="cuda:0",
            precision=precision,
            m=4096,
            n=4096,
            k=4096,
            layout="nt" if precision in plan.EIGHT_BIT else "nn",
        )
        with gemm.settings(case):
            product = gemm.Product(case)
            product.run()
            with torch.cuda.profiler.profile():
                for _ in range(CALLS):
                    product.run()
    sys.exit()

for cache, control in (("warm", "none"), ("cold", "all")):
    with tempfile.TemporaryDirectory() as folder:
        runs = [Path(folder, f"{number}.parquet") for number in range(2)]
        for path in runs:
            subprocess.run(
                [sys.executable, "-m", "torchflops", "bench", "--sizes", "4096", "--cache", cache, "-o", path],
                check=True,
                capture_output=True,
            )
        first, second = (torchflops.analyze(path).by("bench").set_index("precision").median_us for path in runs)
    # One metric, so that each kernel runs once.
    options = (
        f"--clock-control none --cache-control {control} --profile-from-start off --metrics "
        "gpu__time_duration.sum --csv"
    )
    lines = subprocess.run(
        ["ncu", *options.split(), sys.executable, __file__, "--under-ncu"], check=True, capture_output=True, text=True
    ).stdout.splitlines()
    times = [
        float(line.rsplit('","')[-1].strip('"').replace(",", "")) / 1000
        for line in lines
        if "gpu__time_duration" in line
    ]
    for precision, ncu in zip(
        plan.PRECISIONS, torch.tensor(times).view(-1, CALLS).median(1).values.tolist(), strict=True
    ):
        ours = first[precision]
        print(
            f"{cache} {precision}: {ours:.1f} us; second run {100 * (second[precision] / ours - 1):+.1f}%; ncu "
            f"{100 * (ncu / ours - 1):+.1f}%"
        )
