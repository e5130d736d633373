"""Measures cases under the profiler. The clocks here only decide when to stop; results come from the trace."""

import math
import time
from collections.abc import Callable
from statistics import median
from typing import Any, Protocol

import torch
from msgspec.structs import replace
from torch._C._profiler import _RecordFunctionFast

from torchflops import markers
from torchflops.benchmark import gemm
from torchflops.capture.observers import clocks
from torchflops.capture.observers.observer import Observer
from torchflops.capture.profiles import trace_of_results
from torchflops.capture.saving.enrichment import with_samples
from torchflops.capture.session import Session
from torchflops.trace import Trace
from torchflops.trace.metadata import BenchCase

BURST = 10
SUSTAINED_S = 2.0
_MIN_BURSTS = 3
_MAX_BURSTS = 30
_STABLE = 0.005
_FLUSH_BYTES = 2**28
_PROBE_SIZE = 192


class Experiment(Protocol):
    tolerance: float

    def run(self) -> None: ...
    def error(self) -> float: ...


def wait_for(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def seconds_per_call(run: Callable[[], None], device: str, calls: int) -> float:
    wait_for(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait_for(device)
    return (time.perf_counter() - start) / calls


class Runner:
    def __init__(self, budget_s: float, slowest_call_s: float) -> None:
        self.cases: list[BenchCase] = []
        self.traces: list[Trace] = []
        self.notes: list[str] = []
        self._budget_s, self._slowest_call_s = budget_s, slowest_call_s
        self._probes: dict[tuple[str, int | None, int], float] = {}

    def why_not(self, case: BenchCase) -> str | None:
        if (reason := gemm.why_not(case)) or case.device != "cpu":
            return reason
        if self._too_slow(case):
            return (
                f"one product would take over {self._slowest_call_s:g} s, as when the CPU only emulates a format; "
                "raise --budget"
            )
        return None

    def _too_slow(self, case: BenchCase) -> bool:
        """Scales up a small product's time. On a busy machine that is mostly waiting, so a short one proves little."""
        size = _PROBE_SIZE
        while True:
            if (key := (case.precision, case.threads, size)) not in self._probes:
                with gemm.settings(probe := replace(case, m=size, n=size, k=size, batch=1)):
                    run = gemm.Product(probe).run
                    self._probes[key] = min(seconds_per_call(run, "cpu", 1) for _ in range(2))
            if self._probes[key] * case.batch * case.m * case.n * case.k / size**3 <= self._slowest_call_s:
                return False
            if self._probes[key] > self._budget_s / 4:
                return True
            size = size * 4 // 3 // 16 * 16

    def run_gemm(self, case: BenchCase) -> None:
        if reason := self.why_not(case):
            self.cases.append(replace(case, skipped=reason))
        else:
            self.run(case, gemm.Transferring if case.transfer else gemm.Product)

    def run(self, case: BenchCase, build: Callable[[BenchCase], Experiment], repeats: int | None = None) -> None:
        """`repeats` fixes the number of calls, as ranks that communicate need."""
        with gemm.settings(case):
            try:
                experiment = build(case)
                experiment.run()
            except RuntimeError as error:  # out of memory after all, or a shape that torch has no kernel for
                self.cases.append(replace(case, skipped=str(error).strip().splitlines()[0][:200]))
                return
            self._record(case, experiment, repeats)
            deviation = experiment.error()
        self.cases.append(
            replace(
                case,
                rel_error=deviation if math.isfinite(deviation) else None,
                wrong=not deviation <= experiment.tolerance,
            )
        )

    def _record(self, case: BenchCase, experiment: Experiment, repeats: int | None) -> None:
        measured = markers.encode("bench", "measured", case=len(self.cases))
        flush = torch.empty(_FLUSH_BYTES * (case.cache == "cold"), dtype=torch.uint8, device=case.device)

        def measured_call() -> None:
            if case.cache == "cold":
                with _RecordFunctionFast(markers.encode("bench", "flush")):
                    flush.zero_()
            with _RecordFunctionFast(measured):
                experiment.run()

        def keep_busy(seconds: float) -> None:
            deadline = time.perf_counter() + seconds
            with _RecordFunctionFast(markers.encode("bench", "warm-up")):
                while seconds_per_call(experiment.run, case.device, burst) and time.perf_counter() < deadline:
                    pass

        call_s = seconds_per_call(experiment.run, case.device, 1)
        burst = repeats or max(1, min(BURST, int(self._budget_s / _MIN_BURSTS / call_s)))
        if case.mode == "sustained":
            keep_busy(SUSTAINED_S)
        session = Session(use_gpu=case.device != "cpu")
        session.prepare()
        samples: list[dict[str, Any]] = []
        sampler = Observer(clocks.LOSS, self.notes).attach(clocks.watch_clocks, samples)
        session.start()
        try:
            if case.mode == "sustained":
                keep_busy(SUSTAINED_S / 8)  # starting the profiler gave the card a rest
            elif call_s < self._budget_s / _MIN_BURSTS or repeats:
                keep_busy(0)
            self._repeat(case, measured_call, burst, once=bool(repeats))
        finally:
            wait_for(case.device)
            sampler.detach()
            trace = trace_of_results(session.stop())
            self.traces.append(Trace(with_samples(trace.events, samples[:]), trace.metadata))

    def _repeat(self, case: BenchCase, call: Callable[[], None], burst: int, once: bool) -> None:
        """Until another burst no longer moves the median, or the budget is spent. A sustained run uses all of it."""
        deadline, times = time.perf_counter() + self._budget_s, list[float]()
        while True:
            if case.mode == "burst" and case.device != "cpu":
                time.sleep(min(0.02, 4 * burst * times[-1]) if times else 0.02)  # or the power limit sets in
            times.append(seconds_per_call(call, case.device, burst))
            stable = len(times) >= _MIN_BURSTS and abs(median(times) / median(times[:-1]) - 1) < _STABLE
            if (
                once
                or time.perf_counter() > deadline
                or (case.mode == "burst" and (stable or len(times) >= _MAX_BURSTS))
            ):
                return
