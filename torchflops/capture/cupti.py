"""Takes CUPTI out of a program that runs on. Left attached, it slows every launch long after the profiler stops."""

import os
import time

import torch

from torchflops.capture.machine import gpus_with_a_context
from torchflops.capture.session import Session, synchronize

_SWITCH = "TEARDOWN_CUPTI"
_SAFE_WITH_GRAPHS = (12, 6)  # in older CUDA, a later profile of a CUDA graph crashes
_PATIENCE_S = 1


def detach_cupti(session: Session) -> None:
    """Kineto does it at the end of a profile, if asked. A new, empty session keeps that away from the real trace."""
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")[:2]))
    if _SWITCH in os.environ or cuda < _SAFE_WITH_GRAPHS or not gpus_with_a_context():
        return
    session.prepare()
    session.start()
    before, os.environ[_SWITCH] = _threads(), "1"
    try:
        session.stop()
    finally:
        del os.environ[_SWITCH]
    # Kineto's new thread waits for a CUDA call, and until it has had one the process can neither profile nor exit.
    kinetos, deadline = _threads() - before, time.monotonic() + _PATIENCE_S
    while kinetos & _threads() and time.monotonic() < deadline:
        synchronize()
        time.sleep(0.002)


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))
