"""Tells how large a running profile has grown, which torch does not, so that a recording can stop at a budget.

Stopping to look and starting again is no way out: in some releases of torch, an operator or label that is still
open then writes to the first profile's freed memory.
"""

import ctypes
import os
from pathlib import Path

import torch

from torchflops.capture.observers.observer import Observer

_TESTED_RELEASES = tuple(f"2.{minor}." for minor in range(7, 15))
_CALLS_PER_SAMPLE = 32
_BYTES_PER_CALL = 1500
# RecordScope's FUNCTION and USER_SCOPE hold the operators and the labels. Observing the others slows a training step.
_SCOPES = tuple(scope in (0, 7) for scope in range(10))


class _RecordFunctionCallback(ctypes.Structure):
    """As ATen/record_function.h lays it out in the tested releases."""

    _fields_ = (
        ("start", ctypes.c_void_p),
        ("end", ctypes.c_void_p),
        ("sampling_probability", ctypes.c_double),
        ("scopes", ctypes.c_bool * 10),
        ("needs", ctypes.c_bool * 3),
    )


class _SampledCalls:
    """Has ATen call C++'s `std::ios_base::xalloc` for one operator in many.

    That function only adds one to an atomic counter and returns it. So no Python runs inside torch's observers,
    where it would wait for the GIL and meet exceptions in flight.
    """

    def __init__(self) -> None:
        if not torch.__version__.startswith(_TESTED_RELEASES):
            raise NotImplementedError(f"not tested on torch {torch.__version__}")
        library = ctypes.PyDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        self._count_up, self._own_counts = library._ZNSt8ios_base6xallocEv, 0
        self._add = library._ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE
        self._add.argtypes, self._add.restype = [_RecordFunctionCallback], ctypes.c_uint64
        self._remove = library._ZN2at14removeCallbackEm
        self._remove.argtypes = [ctypes.c_uint64]
        self._handles: list[int] = []

    def start(self) -> None:
        address = ctypes.cast(self._count_up, ctypes.c_void_p)
        self._handles.append(self._add(_RecordFunctionCallback(None, address, 1 / _CALLS_PER_SAMPLE, _SCOPES)))

    def stop(self) -> None:
        while self._handles:
            self._remove(self._handles.pop())

    def read(self) -> int:
        self._own_counts += 1
        return (int(self._count_up()) - self._own_counts) * _CALLS_PER_SAMPLE


def _calls_by_memory() -> int:
    """Too many if the program's own memory grows, which errs on the program's side."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_CALL


class Budget:
    """Operator calls while the profiler ran."""

    def __init__(self) -> None:
        self.replayed = 0
        """What graph replays added: they call no operator, but their kernels fill the trace."""
        self._sampled: _SampledCalls | None = None
        self._earlier = 0
        self._started_at: int | None = None

    def watch(self, observer: Observer) -> None:
        self._sampled = _SampledCalls()
        observer.undo.callback(self._sampled.stop)

    def start(self) -> None:
        self._started_at = self._read()
        if self._sampled:
            self._sampled.start()

    def stop(self, spend: bool = True) -> None:
        self._earlier += self._in_this_period() * spend
        self._started_at = None
        if self._sampled:
            self._sampled.stop()

    @property
    def calls(self) -> int:
        return self._earlier + self._in_this_period() + self.replayed

    def _in_this_period(self) -> int:
        started_at = self._started_at
        return 0 if started_at is None else max(self._read() - started_at, 0)

    def _read(self) -> int:
        return self._sampled.read() if self._sampled else _calls_by_memory()
