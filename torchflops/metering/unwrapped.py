"""Counts work below any operator: hand-written Triton kernels, other libraries' cuBLAS products, and regions."""

import sys
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import Any

import torch

from torchflops import markers
from torchflops.analysis.devices.kernels import may_multiply
from torchflops.analysis.formulas import reasons
from torchflops.analysis.formulas.work import Work, unknown
from torchflops.capture import regions
from torchflops.capture.machine import used_gpus
from torchflops.capture.observers import cublas
from torchflops.capture.observers.observer import Span
from torchflops.capture.observers.triton_kernels import follow_triton_kernels, launch_of, program_of
from torchflops.cublas_log import product_in
from torchflops.metering.calls import CPU, Call, Calls, call_of
from torchflops.metering.journal import Journal

_FIRST_PROBES, _PROBE_EVERY = 3, 1021
_LOG_IS_TAKEN = "a recording or another meter has cuBLAS's only log, so products outside torch were not seen"


def follow_regions(journal: Journal, calls: Calls) -> None:
    def span_of(name: str, flops: int) -> Span:
        spans: list[Span] = []

        @journal.observer.guarded
        def begin() -> None:
            if not journal.is_ignored():
                device = torch.cuda.current_device() if used_gpus() else CPU
                call = calls.get(key := (name, flops, device))
                spans.append(journal.running(call or calls.learn(key, Call(name, device, Work(flops, "declared")))))

        begin()
        return spans[0] if spans else nullcontext()

    regions.followers.append(span_of)
    journal.observer.undo.callback(regions.followers.remove, span_of)


def follow_triton(journal: Journal, calls: Calls) -> None:
    observer, programs = journal.observer, dict[str, dict[str, Any] | None]()

    def on_launch(kernel: Any, args: tuple[Any, ...]) -> Span | None:
        if kernel.hash not in programs:
            program = program_of(kernel)
            is_harmless = program["ir"] and "tt.dot" not in program["ir"] and not may_multiply(kernel.name)
            programs[kernel.hash] = None if is_harmless else program
        if not (known := programs[kernel.hash]):
            journal.harmless_launches += 1
            return None
        launch, device = launch_of(kernel, args), torch.cuda.current_device()
        if not (call := calls.get(key := (kernel.hash, device, *launch["grid"], *launch["scalars"].values()))):
            call = call_of(markers.TRITON + kernel.name, device, [], launch | known)
            if "tt.dot" not in known["ir"]:
                call = Call(call.name, device, unknown(reasons.UNKNOWN_OPERATOR))
            call = calls.learn(key, call)
        return journal.running(call)

    def trial(*_: object, **__: object) -> Span:
        return journal.running(None)

    follow_triton_kernels(observer, on_launch, lambda: not journal.is_ignored())
    observer.when_imported("triton.runtime.autotuner", lambda each: observer.around(each.Autotuner, "_bench", trial))
    observer.when_imported(
        "torch._inductor.runtime.triton_heuristics", lambda each: observer.around(each.CachingAutotuner, "bench", trial)
    )


class ForeignProducts:
    """cuBLAS's log costs 20 us a product, so until it has shown one that is not torch's it is read in few steps."""

    def __init__(self, journal: Journal, calls: Calls) -> None:
        self._journal, self._calls = journal, calls
        self._log: cublas.Log | None = None
        self._found, self._last_probe = False, -1
        journal.observer.undo.callback(self._stop)

    def listens_in(self, step: int) -> bool:
        is_probe = step < _FIRST_PROBES or step % _PROBE_EVERY == 0
        return self._found or (is_probe and torch.version.cuda is not None)

    def begin_step(self) -> None:
        journal = self._journal
        if self._log and not self._found:
            self._last_probe = journal.steps - 1
            self._stop()
        if not self.listens_in(journal.steps) or (self._log and self._log is cublas.Log.current):
            return
        if not cublas.Log.current and (libraries := _libraries(len(sys.modules))):
            with suppress(RuntimeError):  # the program has a log of its own
                self._log, journal.drain = cublas.Log(libraries), self._drain

    def _stop(self) -> None:
        if self._log:
            self._log.close()
        self._log = self._journal.drain = None

    def _drain(self, wanted: bool) -> None:
        journal = self._journal
        if self._found and self._log is not cublas.Log.current:
            journal.log.spoiled = _LOG_IS_TAKEN
        lines = self._log.take() if self._log else ()
        for product in filter(None, map(product_in, lines)) if wanted else ():
            if not self._found and (missed := journal.steps - self._last_probe - 1):
                journal.on_stale(missed)
            self._found, device = True, torch.cuda.current_device()
            call = self._calls.get(key := (markers.CUBLAS_PRODUCT, device, *product.values()))
            journal.add_afterwards(call or self._calls.learn(key, call_of(markers.CUBLAS_PRODUCT, device, [], product)))


@lru_cache(maxsize=1)
def _libraries(_modules: int) -> list[Any]:
    """Looking takes milliseconds, and only an import brings another."""
    return cublas.loaded("libcublasLt")
