"""The best rates that a device reaches: GEMMs on shapes that fill it, pure FMA, and memory bandwidth."""

import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from torchflops.analysis.devices.hardware import Hardware
from torchflops.benchmark import gemm
from torchflops.benchmark.runner import Runner, seconds_per_call
from torchflops.capture.regions import region
from torchflops.trace.metadata import BenchCase

_TILES = ((128, 256), (256, 128))
_WAVES = (1, 2, 4)
_DEPTHS = {"fp64": (4096,), "fp32": (4096,), "fp8": (8192, 16384, 32768), "int8": (8192, 16384)}
_CPU_SIZES = (512, 768, 1024, 1536, 2048)
_FINALISTS = 3
_COPIED_BYTES = 2**30


def ceiling_tasks(runner: Runner, device: str, precisions: list[str]) -> Iterator[Callable[[], None]]:
    blank = BenchCase(
        device=device, precision="fp32", m=0, n=0, k=0, threads=torch.get_num_threads() if device == "cpu" else None
    )
    for precision in precisions:
        case = replace(
            blank, experiment="ceiling", precision=precision, layout="nt", fast_accumulation=precision == "fp8"
        )
        yield partial(_search, runner, case)
    if device != "cpu":
        for precision, mode in (("fp32", "burst"), ("fp64", "burst"), ("fp32", "sustained"), ("fp64", "sustained")):
            yield partial(_fma, runner, replace(blank, experiment="fma", precision=precision, mode=mode))
    yield partial(runner.run, replace(blank, experiment="bandwidth"), _Stream)


def _shapes(case: BenchCase) -> Iterator[tuple[int, int, int]]:
    """On a GPU, as many tiles as make whole waves over its SMs, in the squarest grids."""
    if case.device == "cpu":
        yield from ((n, n, n) for n in _CPU_SIZES)
        return
    for waves in _WAVES:
        tiles = waves * torch.cuda.get_device_properties(case.device).multi_processor_count
        for m, n in _TILES:
            grids = [(m * rows, n * (tiles // rows)) for rows in range(1, tiles + 1) if tiles % rows == 0]
            for sides in sorted(grids, key=sum)[:2]:
                yield from ((*sides, k) for k in _DEPTHS.get(case.precision, (8192, 16384)))


def _search(runner: Runner, blank: BenchCase) -> None:
    """A quick timing of each shape picks the few that are measured properly."""
    cases = [replace(blank, m=m, n=n, k=k) for m, n, k in dict.fromkeys(_shapes(blank))]
    rates = {case: rate for case in cases if not runner.why_not(case) and (rate := _quick_rate(case))}
    finalists = sorted(rates, key=rates.__getitem__, reverse=True)[:_FINALISTS]
    for case in finalists or cases[:1]:
        runner.run_gemm(case)
    for case in finalists[:1]:
        runner.run_gemm(replace(case, mode="sustained"))


def _quick_rate(case: BenchCase) -> float | None:
    with gemm.settings(case):
        try:
            run = gemm.Product(case).run
            run()
        except RuntimeError:
            return None
        if case.device == "cpu":
            return case.m * case.n * case.k / seconds_per_call(run, "cpu", 2)
        torch.cuda.synchronize()
        time.sleep(0.01)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for call in (run, run, events[0].record, *[run] * 6, events[1].record, events[1].synchronize):
            call()
        return case.m * case.n * case.k / float(events[0].elapsed_time(events[1]))


def _fma(runner: Runner, case: BenchCase) -> None:
    if importlib.util.find_spec("triton"):
        from torchflops.benchmark.fma import FmaChains

        runner.run(case, FmaChains)
    else:
        runner.cases.append(replace(case, skipped="the FMA kernel needs Triton"))


class _Stream:
    """Reads one buffer and writes another, both far larger than the cache."""

    tolerance = 0.0

    def __init__(self, case: BenchCase) -> None:
        elements = min(_COPIED_BYTES, gemm.free_bytes(case.device) // 4) // 4
        self._source = torch.rand(
            elements, dtype=torch.float32, device=case.device, generator=torch.Generator(case.device)
        )
        self._target = torch.full_like(self._source, math.nan)

    def run(self) -> None:
        with region("stream", bytes=2 * self._source.nbytes):
            torch.neg(self._source, out=self._target)

    def error(self) -> float:
        return float(self._target.add_(self._source).abs_().max())


def measured_hardware(rows: list[dict[str, Any]], device: str) -> Hardware:
    rows = [row for row in rows if row["device"] == device and row["unit"]]

    def best(mode: str) -> dict[tuple[str, str], float]:
        rated = [
            row
            for row in rows
            if row["mode"] == mode and row["tflops"] and "unknown" not in (row["unit"], row["ran_as"])
        ]
        return {(row["unit"], row["ran_as"]): row["tflops"] for row in sorted(rated, key=lambda row: row["tflops"])}

    return Hardware(
        model=rows[0]["device_name"] if rows else device,
        tflops=best("burst"),
        sustained_tflops=best("sustained"),
        bandwidth_gbs=next((row["gbs"] for row in rows if row["experiment"] == "bandwidth"), None),
        sm_count=None if device == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count,
        measured=True,
    )
