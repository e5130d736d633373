"""Tells when a process begins to compute, at no cost until then.

Starting the profiler starts CUDA, which fixes CUDA_VISIBLE_DEVICES and rules out the GPU for forked children. So on
a machine with a GPU it must not start before the program needs it, and in a launcher or a data worker never.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchflops.capture.dense import is_dense
from torchflops.capture.observers.dispatch import Interceptor, Kernel, can_take, later_keys, operator_named
from torchflops.capture.observers.observer import Observer, never_compiled

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def could_start_cuda() -> bool:
    return bool(torch.version.cuda or torch.version.hip) and any(map(os.path.exists, _GPU_DRIVERS))


def watch_first_work(observer: Observer, on_work: Callable[[], None], on_cuda: Callable[[], None]) -> None:
    """Either callback must detach this observer."""

    @never_compiled
    def first_call(name: str, proceed: Kernel, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name == "aten::dot" and args[0].numel() == 1:  # before 2.9, importing torch's compiler does this
            return proceed(keys & later_keys(), *args, **kwargs)
        observer.guarded(on_work)()
        # The call that got here began before the profiler did, so it is made anew for the profiler to see.
        return operator_named(name)(*args, **kwargs)

    def kernel_for(name: str, proceed: Kernel) -> Kernel:
        return partial(first_call, name, proceed)

    interceptor = Interceptor(observer)
    for name in filter(can_take, filter(is_dense, torch._C._dispatch_get_all_op_names())):
        interceptor.take(name, partial(kernel_for, name))
    observer.undo.callback(_let_other_threads_arrive)
    torch.cuda._lazy_call(observer.guarded(on_cuda))


def _let_other_threads_arrive() -> None:
    """A call that began just before the profiler did is seen only if it still meets our kernel."""
    if threading.active_count() > 1:
        time.sleep(0.02)
