"""Times whole processes side by side."""

import re
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

TORCHFLOPS = str(Path(sys.executable).with_name("torchflops"))


def seconds(commands, runs):
    """The median for each command. They take turns, so that a slow spell of the machine meets them all."""
    times = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def megabytes(command, children=True):
    """Peak memory, in a run of its own since watching takes time. Pages that processes share count once."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError, TypeError):
            family = [process, *process.children(recursive=True)] if children else [process]
            high_water = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
            peak = max(peak, 1024 * int(high_water), sum(each.memory_full_info().pss for each in family))
        time.sleep(0.005)
    return peak / 1e6
