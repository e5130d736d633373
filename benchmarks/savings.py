"""On a GPU: applies findings, and prints the saving that each predicted beside the one measured, for one step.

    python benchmarks/savings.py FOLDER [CASE...]

The folder keeps each case's traces and times. A case that is already there is only analysed again.
"""

import json
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import torch
from advised import CASES

import torchflops

STEPS, ROUNDS, SECONDS = 4, 3, 0.3


def microseconds(step, calls):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls * 1e6


def measure(name, folder, all_compiled, turn):
    try:
        steps = {"before": CASES[name][1](False), "after": CASES[name][1](True)}
        for step in steps.values():
            microseconds(step, 4)
            torch.cuda.empty_cache()
    finally:
        all_compiled.wait()
    with turn:
        calls = {side: int(SECONDS * 1e6 / microseconds(step, 4)) + 10 for side, step in steps.items()}
        # All timing comes first: a profiler can slow a process even after it stops.
        rounds = [[microseconds(step, calls[side]) for side, step in steps.items()] for _ in range(ROUNDS)]
        for side, step in steps.items():
            skip = min(calls[side], 200) + 20
            with torchflops.record(folder / f"{name}.{side}.parquet", skip=skip, steps=STEPS) as recording:
                for _ in range(skip + STEPS):
                    step()
                    recording.step()
        (folder / f"{name}.json").write_text(
            json.dumps([statistics.median(each) for each in zip(*rounds, strict=True)])
        )
        torch.cuda.empty_cache()


def show(name, folder):
    before, after = json.loads((folder / f"{name}.json").read_text())
    findings, kind = torchflops.analyze(folder / f"{name}.before.parquet").findings, CASES[name][0]
    place, predicted = next(
        ((place, each["step_saving_us"]) for place, each in enumerate(findings, 1) if each["kind"] == kind), (0, 0)
    )
    left = torchflops.analyze(folder / f"{name}.after.parquet").findings
    remaining = sum(each["step_saving_us"] for each in left if each["kind"] == kind)
    print(
        f"{name:20} {kind:19} finding {place}: {before:6.0f} -> {after:6.0f} us; saved {before - after:6.0f}, "
        f"predicted {predicted:6.0f} ({predicted / (before - after) - 1:+.0%})"
        + f", of which {remaining:.0f} is still advised"
        * bool(remaining)
    )


if __name__ == "__main__":
    folder, names, context = Path(sys.argv[1]), sys.argv[2:] or list(CASES), multiprocessing.get_context("spawn")
    folder.mkdir(parents=True, exist_ok=True)
    missing = [name for name in names if not (folder / f"{name}.json").exists()] * torch.cuda.is_available()
    shared = folder, context.Barrier(len(missing) or 1), context.Lock()
    processes = [context.Process(target=measure, args=(name, *shared)) for name in missing]
    for act in context.Process.start, context.Process.join:
        list(map(act, processes))
    for name in names:
        if (folder / f"{name}.json").exists():
            show(name, folder)
