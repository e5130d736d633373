"""The samples and their summary, as data. What is not known is None."""

import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from torchflops.watching.gauge import Gauge
from torchflops.watching.tally import Tally

Row = dict[str, Any]
_SHARES = (
    "active_pct",
    "tensor_pct",
    "tensor_peak_pct",
    "fp32_pct",
    "fp64_pct",
    "fp64_tensor_pct",
    "bandwidth_pct",
    "memory_active_pct",
)
_RATES = ("fp32_tflops", "fp64_tflops", "gbs")
_FIGURES = (*_SHARES, *_RATES, "sm_clock_mhz", "power_w")
SAMPLE_COLUMNS = ("unix_time", "host", "gpu", "seconds", *_FIGURES, "peak_memory_bytes", "throttle")


def sample_row(gauge: Gauge) -> Row:
    tally = gauge.recent
    place = {"unix_time": time.time(), "host": socket.gethostname(), "gpu": gauge.device.label}
    return place | {"seconds": tally.seconds} | _figures(tally.whole()) | _extremes(tally)


def summarise(gauges: list[Gauge], notes: list[str], command: list[str], status: int | None) -> Row:
    ids_are_ours = any(gauge.users.own for gauge in gauges)
    gpus, own_notes = zip(*(_of_gpu(gauge, ids_are_ours) for gauge in gauges), strict=True)
    return {
        "command": command or None,
        "exit_status": status,
        "host": socket.gethostname(),
        "seconds": max(gauge.run.seconds for gauge in gauges),
        "gpus": list(gpus),
        "total": _total(gpus, any(gauge.device.is_slice for gauge in gauges)),
        "notes": [*(f"{note}." for note in notes), *merged_notes(gauges, own_notes)],
    }


def merged_notes(gauges: list[Gauge], notes: Iterable[Iterable[str]]) -> list[str]:
    """What holds for several GPUs is said once."""
    labels = defaultdict(list)
    for gauge, own in zip(gauges, notes, strict=True):
        for note in own:
            labels[note].append(gauge.device.label)
    return [f"{'Each of GPUs' if each[1:] else 'GPU'} {', '.join(each)}: {note}." for note, each in labels.items()]


def summary_rows(summary: Row) -> list[Row]:
    """Flat: a row for each GPU and time base."""
    bases = ("while_active", "whole_run")
    return [
        {"gpu": gpu["gpu"], "over": base} | gpu[base] | {name: gpu[name] for name in gpu if name not in bases}
        for base in bases
        for gpu in summary["gpus"]
    ]


def _of_gpu(gauge: Gauge, ids_are_ours: bool) -> tuple[Row, list[str]]:
    tally = gauge.run
    whole, active = tally.whole(), tally.while_active()
    shared, sharing = gauge.users.verdict(ids_are_ours, bool(active))

    def summed(name: str, scale: float) -> float | None:
        return whole[name] * scale * tally.seconds if name in whole else None

    row = {
        "gpu": gauge.device.label,
        "name": gauge.name,
        "uuid": gauge.uuid,
        "hardware": gauge.hardware and gauge.hardware.model,
        "active_seconds": summed("active_pct", 0.01),
        "while_active": _figures(active),
        "whole_run": _figures(whole),
        "fp32_flops": summed("fp32_tflops", 1e12),
        "fp64_flops": summed("fp64_tflops", 1e12),
        "energy_j": gauge.energy_j,
        **_extremes(tally),
        "processes": gauge.users.most_at_once,
        "shared": shared,
    }
    holes = "figures with a hole are left out of the whole run, and its active time is only the part that was read"
    return row, [*filter(None, [sharing]), *gauge.notes(), *[holes] * bool(active.keys() - whole.keys())]


def _figures(means: dict[str, float]) -> Row:
    return {name: means.get(name) for name in _FIGURES}


def _extremes(tally: Tally) -> Row:
    throttle = None if tally.throttle is None else ", ".join(sorted(tally.throttle)) or "none"
    return {"peak_memory_bytes": tally.peak_memory_bytes, "throttle": throttle}


def _total(gpus: Iterable[Row], has_slices: bool) -> Row:
    """Over the whole run. Slices differ in size, and each reports all of its card's power."""
    rows = [gpu | gpu["whole_run"] for gpu in gpus]
    ways = dict.fromkeys(_SHARES, fmean) | dict.fromkeys(
        (*_RATES, "fp32_flops", "fp64_flops", "power_w", "energy_j"), sum
    )
    columns = {name: [row[name] for row in rows] for name in ways}
    return {name: None if has_slices or None in values else ways[name](values) for name, values in columns.items()}
