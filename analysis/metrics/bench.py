"""The result rows of `bench`, worked out from its trace."""

import re
from typing import Any

import msgspec
import numpy as np

from torchflops.analysis.join.tables import Launches
from torchflops.analysis.metrics.clocks import typical_clocks
from torchflops.columns import Groups
from torchflops.trace import Trace
from torchflops.trace.events import Events
from torchflops.trace.metadata import BenchCase

BenchRow = dict[str, Any]
"""A case's fields and its results. The bench view declares them."""
_CASE = ("rank", "experiment", "device", "precision", "m", "n", "k", "batch", "layout", "alpha", "beta")
_CONDITIONS = ("threads", "cache", "mode", "transfer")


def case_of(row: BenchRow) -> tuple[Any, ...]:
    """Equal for two rows that measured the same thing."""
    return tuple(row[name] for name in (*_CASE, *_CONDITIONS))


def bench_rows(trace: Trace, launches: Launches) -> list[BenchRow]:
    return [
        {"rank": trace.metadata.rank or 0}
        | msgspec.structs.asdict(case)
        | _results(case, launches[launches.case.isin(index)], trace.events)
        for index, case in enumerate(trace.metadata.bench_cases)
    ]


def _results(case: BenchCase, launches: Launches, events: Events) -> BenchRow:
    if not len(launches):
        return {"unit": None, "tflops": None}
    repeats = Groups.of(launches.repeat)

    def median_us(times: Any) -> float:
        return float(np.median(repeats.sum(times))) / 1000

    is_copy = case.experiment == "bandwidth"
    work_ns = launches.bytes_ns if is_copy else launches.math_ns
    times = repeats.sum(work_ns) / 1000
    low, middle, high = (float(each) for each in np.percentile(times, [25, 50, 75]))
    flops, main = launches.flops.sum() // len(repeats), int(np.argmax(work_ns))

    moved = float(launches.bytes[work_ns > 0].sum()) / len(repeats)

    def rate(microseconds: float) -> float | None:
        return flops / microseconds / 1e6 if microseconds and flops else None

    peak, tflops = launches.peak.at(main), rate(middle)
    row = {
        "unit": launches.unit.at(main),
        "ran_as": launches.precision.at(main),
        "flops": flops,
        "repeats": len(repeats),
        "median_us": middle,
        "best_us": float(times.min()),
        "spread_pct": 100 * (high - low) / middle if middle else None,
        "tflops": tflops,
        "best_tflops": rate(float(times.min())),
        "tflops_with_helpers": rate(median_us(launches.call_ns)),
        "peak_tflops": peak,
        "peak_pct": 100 * tflops / peak if tflops and peak else None,
        "gbs": moved / middle / 1000 if middle and moved else None,
        "kernel": launches.kernel.at(main),
        "device_name": launches.device.at(main).name,
        **typical_clocks(launches.sample, launches.duration_ns),
    }
    if case.transfer or case.experiment == "split":  # these repeats end with a synchronisation
        wall_us = float(np.median(events.duration_ns[launches.repeat[repeats.first]])) / 1000
        row |= {"wall_us": wall_us, "end_to_end_tflops": rate(wall_us)}
    if case.transfer:
        for name, direction in (("to_device_us", "HtoD"), ("to_host_us", "DtoH")):
            row[name] = median_us(launches.duration_ns * launches.kernel.test(re.compile(direction).search))
    return row


def with_comparisons(rows: list[BenchRow]) -> list[BenchRow]:
    """Adds each CPU row's speed-up over the fewest threads, and each GEMM's over plain fp32 at its size."""
    timed = [row for row in rows if row["tflops"] and row["threads"]]
    compared = {}
    for row in timed:
        series = [other for other in timed if case_of(other | {"threads": row["threads"]}) == case_of(row)]
        base = min(series, key=lambda other: other["threads"])
        if len(series) > 1:
            speedup = row["tflops"] / base["tflops"]
            compared[id(row)] = {"speedup": speedup, "efficiency_pct": 100 * speedup * base["threads"] / row["threads"]}
    gemms = [row for row in rows if row["tflops"] and row["experiment"] == "gemm"]
    plain = {_size_of(row): row for row in gemms if row["ran_as"] == "fp32" and row["unit"] in ("cuda_core", "cpu")}
    for row in gemms if len({row["precision"] for row in gemms}) > 1 else ():
        if fp32 := plain.get(_size_of(row)):
            compared.setdefault(id(row), {})["speedup_over_fp32"] = row["tflops"] / fp32["tflops"]
    return [row | compared.get(id(row), {}) for row in rows]


def _size_of(row: BenchRow) -> tuple[Any, ...]:
    """8-bit products have only one layout, whichever was asked for."""
    return case_of(
        row | {"precision": None, "layout": "nn" if row["precision"] in ("fp8", "int8", "fp4") else row["layout"]}
    )


def crossovers(rows: list[BenchRow]) -> list[BenchRow]:
    """For each precision that ran on both: the smallest size from which the GPU is always the faster."""
    found = []
    timed = [row for row in rows if row["tflops"] and row["experiment"] == "gemm"]
    for precision, transfer in dict.fromkeys(
        (row["precision"], row["transfer"]) for row in timed if row["device"] != "cpu"
    ):
        rates: dict[tuple[int, ...], dict[bool, float]] = {}
        for row in timed:
            if row["precision"] == precision and (row["device"] == "cpu" or row["transfer"] == transfer):
                sides = rates.setdefault((row["flops"], row["m"], row["n"], row["k"]), {})
                rate = row.get("end_to_end_tflops") or row["tflops"]
                sides[row["device"] != "cpu"] = max(rate, sides.get(row["device"] != "cpu", 0))
        if both := sorted(size for size, sides in rates.items() if len(sides) == 2):
            losses = [i for i, size in enumerate(both) if rates[size][True] <= rates[size][False]]
            wins = both[max(losses, default=-1) + 1 :]
            shape = "x".join(map(str, wins[0][1:])) if wins else None
            found.append(
                {"precision": precision, "transfer": transfer, "gpu_faster_from": shape, "at_every_size": not losses}
            )
    return found


def split_results(rows: list[BenchRow]) -> list[BenchRow]:
    """One GEMM over all ranks: its rate, the share of communication, and the efficiency against one rank."""
    results = []
    parts = [row for row in rows if row["experiment"] == "split" and row["tflops"]]
    for precision in dict.fromkeys(row["precision"] for row in parts):
        own = [row for row in parts if row["precision"] == precision]
        wall_us, flops = max(row["wall_us"] for row in own), sum(row["flops"] for row in own)
        m, n, k = sum(row["m"] for row in own), own[0]["n"], own[0]["k"]
        alone = [
            row["tflops"]
            for row in rows
            if row["tflops"]
            and (row["experiment"], row["precision"], row["m"], row["n"], row["k"]) == ("gemm", precision, m, n, k)
        ]
        tflops = flops / wall_us / 1e6
        results.append(
            {"precision": precision, "m": m, "n": n, "k": k, "ranks": len(own), "tflops": tflops}
            | {"communication_pct": 100 * (1 - max(row["median_us"] for row in own) / wall_us)}
            | {"scaling_efficiency_pct": 100 * tflops / len(own) / float(np.mean(alone)) if alone else None}
        )
    return results
