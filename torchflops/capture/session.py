"""One period of torch's profiler, over all threads, with shapes and FLOP estimates on."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._C._autograd import _toggle_collection_dynamic
from torch._C._profiler import ProfilerActivity, _ExperimentalConfig
from torch.autograd import profiler

from torchflops.capture.profiles import trace_of_results
from torchflops.capture.sampler import Sampler, used_gpus
from torchflops.columns import Table
from torchflops.errors import TorchflopsError
from torchflops.trace import Metadata, Trace, event_table


class OwnProfile(profiler.profile):
    """Tells our profiler from the program's."""


def check_no_profiler() -> None:
    if profiler._is_profiler_enabled:
        raise TorchflopsError(
            "a profiler is already running, and torch allows one at a time. Use torchflops.analyze(profile) on it "
            "once it has finished."
        )


def synchronize() -> None:
    for index in used_gpus():
        torch.cuda.synchronize(index)


class Session:
    """Creating one prepares the profiler, which is what a schedule's warm-up does."""

    def __init__(self, use_gpu: bool = True) -> None:
        self._profile: Any
        self._profile = OwnProfile(
            use_device="cuda" if use_gpu and torch.cuda.is_available() else None,
            use_kineto=True,
            record_shapes=True,
            with_flops=True,
            experimental_config=_ExperimentalConfig(profile_all_threads=True),
        )
        self._sampler: Sampler | None = None
        # Kineto logs each start and stop at its highest level. It reads this once, when first prepared.
        quieten = "KINETO_LOG_LEVEL" not in os.environ
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        try:
            # Off the main thread it complains of a client for on-demand tracing, which is not in use.
            with nullcontext() if threading.current_thread() is threading.main_thread() else _without_stderr():
                self._profile._prepare_trace()
        finally:
            if quieten:
                del os.environ["KINETO_LOG_LEVEL"]

    @property
    def started(self) -> bool:
        return self._sampler is not None

    def start(self) -> None:
        synchronize()  # or kernels would run whose launches the trace lacks
        self._profile._start_trace()
        self._sampler = Sampler()

    def stop(self) -> Trace:
        if not self._sampler:
            self.start()  # torch has no other way out of a prepared profiler
        assert self._sampler
        _stop_other_threads_recording()
        try:
            synchronize()
            if self._profile.use_device:
                torch.cuda.synchronize()  # also for work that torch did not allocate for
        except RuntimeError:
            pass  # the program broke the GPU's context and has seen its own error; what ran is still saved
        samples = self._sampler.stop()
        self._profile.use_device = None
        self._profile.__exit__(None, None, None)
        trace = trace_of_results(self._profile.kineto_results)
        return Trace(Table.concat([trace.events, samples]), trace.metadata)


def _stop_other_threads_recording() -> None:
    """torch frees its buffers without waiting for other threads, which may still be writing to them."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    if all(thread.name.startswith("torchflops") for thread in others):
        return
    with _without_stderr():  # it logs a warning about timelines, which does not apply when it is about to stop
        _toggle_collection_dynamic(False, {ProfilerActivity.CPU})
    time.sleep(0.02)


@contextmanager
def _without_stderr() -> Iterator[None]:
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def joined(traces: Sequence[Trace]) -> Trace:
    if not traces:
        return Trace(event_table(0), Metadata(source="record"))
    metadata = max(traces, key=lambda trace: len(trace.metadata.gpus)).metadata
    return Trace(Table.concat([trace.events for trace in traces]), metadata)
