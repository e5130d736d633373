"""Are a meter's counts the true ones? Runs programs.py's programs under `torchflops meter`, and compares each step.

python benchmarks/meter_counts.py [NAME ...]
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import programs
from timing import TORCHFLOPS


def line(name):
    with tempfile.TemporaryDirectory() as folder:
        command = [TORCHFLOPS, "meter", "-o", f"{folder}/steps.csv", programs.__file__, name]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode or not (files := sorted(Path(folder).iterdir())):
            return f"{name:20} failed: {done.stderr[-2000:]}"
        steps = pd.read_csv(files[0])
    steps = steps.query("stage == 'train'") if (steps.stage == "train").any() else steps
    true = json.loads(done.stdout.splitlines()[-1])["flops"]
    errors = pd.Series([100 * (found / each - 1) for found, each in zip(steps.model_flops, true, strict=False)])
    return (
        f"{name:20} {len(steps)} of {len(true)} steps, {errors.isna().sum()} without a count, "
        f"errors {errors.min():+.2f}% to {errors.max():+.2f}%"
    )


with ThreadPoolExecutor(12 if programs.ON_GPU else 2) as pool:
    print(*pool.map(line, sys.argv[1:] or programs.PROGRAMS), sep="\n")
