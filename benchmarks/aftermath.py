"""Whether a launch-bound loop runs as fast after a window as before it, beside the same loop unrecorded."""

import subprocess
import sys
import tempfile
import time
from statistics import median

from recording import training_step

HALF, RUNS = 500, 4


def measure():
    step, times = training_step(), []
    for _ in range(2 * HALF + 200):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    print(1000 * median(times[100 : HALF - 30]), 1000 * median(times[-HALF:]))


if sys.argv[1:]:
    measure()
else:
    with tempfile.TemporaryDirectory() as folder:
        record = ["-m", "torchflops", "record", "--force", "-o", folder, "--skip", str(HALF), "--steps", "4"]
        for _ in range(RUNS):
            for name, start in {"unrecorded": [], "recorded": record}.items():
                done = subprocess.run([sys.executable, *start, __file__, "loop"], check=True, capture_output=True)
                before, after = map(float, done.stdout.split())
                print(f"{name}: {before:.3f} ms before, {after:.3f} ms after ({100 * (after / before - 1):+.1f}%)")
