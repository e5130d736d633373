"""Projects each of two traces of one program onto the other's GPU, and prints the error in a step's busy time.

python benchmarks/projection.py A B [A B ...]
"""

import sys
from pathlib import Path

import torchflops


def timed_steps(report):
    return set(report.by("step").dropna(subset="unprofiled_step_us").step)


for pair in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    reports = list(map(torchflops.analyze, pair))
    common = set.intersection(*map(timed_steps, reports))
    reports = [report.narrowed(step=common) for report in reports]
    for here, there in reports, reports[::-1]:
        result, measured = here.project(there.summary["devices"][0]["peaks"]).summary, there.summary["steps"]["busy_us"]
        inside = result["busy_low_us"] <= measured <= result["busy_high_us"]
        print(
            f"{Path(pair[0]).name:32} {result['source']} -> {result['target']}: {result['measured_busy_us']:6.0f} us, "
            f"projected {result['busy_us']:6.0f}, measured {measured:6.0f} ({result['busy_us'] / measured - 1:+.1%})"
            + ", outside the range"
            * (not inside)
        )
