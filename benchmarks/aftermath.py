"""A launch-bound loop's speed before and after a window, beside the same loop unrecorded.

The processes take turns of a few steps each, because the host's speed drifts by more than what is measured.
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from recording import training_step

STEPS_A_TURN, TURNS, COPIES = 10, 30, 3


def take_turns():
    step = training_step()
    print(flush=True)
    for _ in sys.stdin:
        times = []
        for _ in range(STEPS_A_TURN):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        print(1000 * median(times), flush=True)


def turn(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def compare(folder):
    record = ["-m", "torchflops", "record", "--quiet", "--skip", str(20 + TURNS * STEPS_A_TURN + 5), "--steps", "4"]
    ways = {"unrecorded": (False, {}), "recorded": (True, {}), "CUPTI left attached": (True, {"TEARDOWN_CUPTI": "0"})}
    players = [
        (
            name,
            subprocess.Popen(
                [sys.executable, *[*record, "-o", f"{folder}/{name}{copy}/"] * recorded, __file__, "loop"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | variables,
            ),
        )
        for copy in range(COPIES)
        for name, (recorded, variables) in ways.items()
    ]
    for _, process in players:
        process.stdout.readline()
    for phase, turns in {"before": TURNS, "window": 10, "after": TURNS}.items():
        times = {name: [] for name in ways}
        for _ in range(turns):
            for name, process in players:
                times[name].append(turn(process))
        for name in ways if phase != "window" else ():
            step, plain = median(times[name]), median(times["unrecorded"])
            print(f"{phase}, {name}: {step:.3f} ms ({100 * (step / plain - 1):+.1f}%)")
    for _, process in players:
        process.communicate(timeout=30)


if sys.argv[1:]:
    take_turns()
else:
    with tempfile.TemporaryDirectory() as scratch:
        compare(scratch)
