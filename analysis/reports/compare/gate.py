"""How much slower the second run is, beyond noise, and whether that can be judged at all."""

from collections.abc import Sequence
from math import hypot, sqrt
from typing import Any

import numpy as np

from torchflops.analysis.metrics.bench import case_of
from torchflops.analysis.reports.compare.cases import timed_cases
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.typical import of_first_stage, timed_alike
from torchflops.errors import TorchflopsError

# Between two runs, whatever the steps within each say.
_HOST_DRIFT_PCT, _GPU_DRIFT_PCT = 15.0, 1.0
_FOLLOWS_THE_HOST = 0.1  # idle
_ERRORS_OF_A_MEDIAN = 3 * 1.253 / 1.349  # three standard errors, from the interquartile range


def step_noise_pct(before: Results, after: Results) -> float:
    step = before.summary["steps"]
    follows_host = (
        not before.ledger.on_gpu.any() or not step or (step["idle_us"] or 0) > _FOLLOWS_THE_HOST * step["busy_us"]
    )
    times = ([each.unprofiled_ns or 0 for each in timed_alike(run)] for run in (before, after))
    return max(_HOST_DRIFT_PCT if follows_host else _GPU_DRIFT_PCT, _scatter_pct(*times))


def busy_noise_pct(before: Results, after: Results) -> float:
    """A kernel's duration is the GPU's own. A CPU's operators follow the host."""
    if before.ledger.on_gpu.any() or not (before.steps and after.steps):
        return 0.0
    return max(
        _HOST_DRIFT_PCT, _scatter_pct(*([row["busy_us"] for row in of_first_stage(run)] for run in (before, after)))
    )


def _scatter_pct(*samples: Sequence[float]) -> float:
    def error(times: Sequence[float]) -> float:
        low, middle, high = np.percentile(times or [1], [25, 50, 75])
        return float(100 * _ERRORS_OF_A_MEDIAN * (high - low) / (middle or 1) / sqrt(len(times) or 1))

    return hypot(*map(error, samples))


def case_times(run: Results) -> dict[tuple[Any, ...], float]:
    return {case_of(row): row["median_us"] for row in timed_cases(run)}


def check_comparable(before: Results, after: Results, gate: str) -> None:
    """A gate must not pass or fail on times that mean different things."""
    if bool(before.summary["steps"]) != bool(after.summary["steps"]):
        raise TorchflopsError(f"{gate} needs steps in both traces or in neither")
    old, new = case_times(before), case_times(after)
    if (old or new) and old.keys().isdisjoint(new):
        raise TorchflopsError(f"{gate} on a benchmark needs another with some of the same cases")
    for run in (before, after):
        name = run.job.digest.processes[0].name
        if not run.summary["totals"]["busy_us"] or any(each.lacks_kernels for each in run.job.digest.processes):
            raise TorchflopsError(f"{gate} cannot judge {name}: it is empty, or kernels are missing from it")
        if run.job.incomplete or not (run.summary["complete"] or run.summary["steps"]):
            raise TorchflopsError(f"{gate} cannot judge {name}: it is partial")
