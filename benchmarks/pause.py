"""The longest pause and the added memory when a long training loop reaches the default budget."""

import resource
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import pairwise

from recording import training_step

STEPS = 1200


def measure(output=None):
    step, ends = training_step(), [time.perf_counter()]
    if output:
        import torchflops
    with torchflops.record(output) if output else nullcontext():
        for _ in range(STEPS):
            step()
            ends.append(time.perf_counter())
    print(max(b - a for a, b in pairwise(ends)), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000)


if sys.argv[1:]:
    measure(*sys.argv[2:])
else:
    with tempfile.TemporaryDirectory() as folder:
        loop = [__file__, "loop"]
        commands = {
            "unrecorded": loop,
            "torchflops record": ["-m", "torchflops", "record", "-o", f"{folder}/command.parquet", *loop],
            "with torchflops.record()": [*loop, f"{folder}/block.parquet"],
        }
        for name, command in commands.items():
            done = subprocess.run([sys.executable, *command], check=True, capture_output=True)
            pause, megabytes = map(float, done.stdout.split())
            print(f"{name}: longest step {pause:.2f} s, peak memory {megabytes:.0f} MB")
