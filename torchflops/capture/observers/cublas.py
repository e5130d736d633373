"""Has cuBLAS log each product, whoever asks for it, and leave a mark in the profile as it does.

The log has the shapes and no exact time. So the logger's callback is a function of the CUDA runtime that does nothing,
which the profiler sees just before the product's kernels. No Python runs inside cuBLAS.
"""

import ctypes
import os
from pathlib import Path
from typing import ClassVar

from torchflops.capture.background import Descriptor
from torchflops.capture.observers.observer import Observer
from torchflops.markers import CUBLAS_MARK

LOSS = "cuBLAS products outside torch's operators were not counted"
_PRODUCTS = 2  # the logger's mask for calls that launch kernels


def loaded(name: str) -> list[ctypes.CDLL]:
    """The copies of one of CUDA's libraries in this process, on a machine with a GPU."""
    lines = Path("/proc/self/maps").read_text().splitlines() if os.path.exists("/dev/nvidiactl") else []
    return [
        ctypes.CDLL(path) for path in sorted({line.split(maxsplit=5)[-1] for line in lines if f"/{name}.so" in line})
    ]


class Log:
    """cuBLASLt has one logger in a process, so a new log ends the last."""

    current: ClassVar["Log | None"] = None
    _file: ClassVar[tuple[Descriptor, ctypes.c_void_p] | None] = None

    def __init__(self, libraries: list[ctypes.CDLL], callback: object = None) -> None:
        if any(name.startswith("CUBLASLT_LOG_") for name in os.environ):
            raise RuntimeError("the program has a cuBLASLt log of its own")
        if Log.current:
            Log.current.close()
        self._libraries, self._libc = libraries, ctypes.CDLL(None)
        if not (Log._file and Log._file[0].number):  # it is never closed, since another thread may still be writing
            self._libc.fdopen.restype, log = ctypes.c_void_p, Descriptor(os.memfd_create("cublas"))
            Log._file = log, ctypes.c_void_p(self._libc.fdopen(log.number, b"a"))
        self._log, self._stream = Log._file
        Log.current = self
        self.take()
        for library in libraries:
            library.cublasLtLoggerSetFile(self._stream)
            library.cublasLtLoggerSetCallback(callback)
        self.listen(True)

    def listen(self, wanted: bool) -> None:
        for library in self._libraries if Log.current is self else ():
            library.cublasLtLoggerSetMask(_PRODUCTS * wanted)

    def take(self) -> list[str]:
        """The lines since it was last called."""
        self._libc.fflush(self._stream)
        if not (Log.current is self and (number := self._log.number) and (size := os.fstat(number).st_size)):
            return []
        text = os.pread(number, size, 0)
        os.ftruncate(number, 0)
        return text.decode(errors="replace").splitlines()

    def close(self) -> None:
        if Log.current is self:
            self.listen(False)
            Log.current = None
            for library in self._libraries:
                library.cublasLtLoggerSetCallback(None)
                library.cublasLtLoggerSetFile(ctypes.c_void_p.in_dll(self._libc, "stdout"))


def watch_cublas(observer: Observer, lines: list[str]) -> None:
    """`lines` gets the log when the observer is detached."""
    if (libraries := loaded("libcublasLt")) and (runtimes := loaded("libcudart")):
        log = Log(libraries, runtimes[0][CUBLAS_MARK])
        observer.undo.callback(log.close)
        observer.undo.callback(lambda: lines.extend(log.take()))
        observer.undo.callback(log.listen, False)
