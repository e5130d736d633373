"""Counts operator calls while the profiler runs, so that a recording can stop at a budget.

torch tells nothing of a running profile's size, and the process's memory also grows with the program's own data.
So this adds a sampled observer through ATen's C++ interface (ATen/record_function.h). It sees one call in many.
"""

import ctypes
import itertools
from pathlib import Path

import torch
from torch._C._profiler import RecordScope

_SAMPLES_PER_BUDGET = 500
# These two hold the operators and the labels. Observing the other scopes slows a training step.
_SCOPES = tuple(scope in (RecordScope.FUNCTION.value, RecordScope.USER_SCOPE.value) for scope in range(10))
_Observer = ctypes.CFUNCTYPE(None)


class _RecordFunctionCallback(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        ("end", _Observer),
        ("sampling_probability", ctypes.c_double),
        ("scopes", ctypes.c_bool * 10),
        ("needs", ctypes.c_bool * 30),  # inputs, outputs, ids, and room for a later release's additions
    )


# Never freed, since a call in flight may outlive an observer's removal.
_observers: list[object] = []


class OperatorCounter:
    def __init__(self, budget: int = 1) -> None:
        """The larger the budget, the rarer the samples. Without one, every call is counted."""
        self._probability = min(1.0, _SAMPLES_PER_BUDGET / budget)
        self._samples, self.replayed = itertools.count(), 0
        self._observer = _Observer(self._samples.__next__)  # it runs no bytecode, so it swallows no Ctrl-C
        _observers.append(self._observer)
        library = ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"))))
        self._add = library._ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE
        self._add.argtypes, self._add.restype = [_RecordFunctionCallback], ctypes.c_uint64
        self._remove = getattr(library, "_ZN2at14removeCallbackEm", None) or library._ZN2at14removeCallbackEy
        self._remove.argtypes = [ctypes.c_uint64]
        self._handle: int | None = None

    def start(self) -> None:
        self._handle = self._add(_RecordFunctionCallback(None, self._observer, self._probability, _SCOPES))

    def stop(self) -> None:
        if self._handle is not None:
            self._remove(self._handle)
            self._handle = None

    @property
    def calls(self) -> int:
        samples = int(repr(self._samples).removeprefix("count(").removesuffix(")"))
        return round(samples / self._probability) + self.replayed
