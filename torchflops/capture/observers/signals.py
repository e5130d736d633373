"""Holds back a signal that would kill the program until the trace is saved, unseen by the program.

faulthandler's native handler writes to a pipe, even while the main thread waits in native code. Python still
reports the default handler, and one that the program sets replaces ours.
"""

import ctypes
import faulthandler
import os
import signal
import sys
import termios
import weakref
from pathlib import Path
from threading import local

from torchflops.capture.background import start_detached
from torchflops.capture.observers.observer import Observer

_FATAL = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_DEFAULT = None  # SIG_DFL as a pointer

_python = ctypes.PyDLL(None)
_python.PyOS_getsig.restype = _python.PyOS_setsig.restype = ctypes.c_void_p
_python.PyOS_setsig.argtypes = [ctypes.c_int, ctypes.c_void_p]
_forking = local()


class _PipeEnd:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def fileno(self) -> int:
        return self._descriptor

    def flush(self) -> None:
        pass


class _Held:
    def __init__(self, observer: Observer, number: int, reading: int, writing: int) -> None:
        self.number, self._reading = number, reading
        os.set_blocking(writing, False)
        # With one thread's traceback only, a signal that lands on a native thread would write nothing.
        faulthandler.register(number, end := _PipeEnd(writing), all_threads=True)
        # faulthandler lets go of the file if the program registers this signal itself.
        self._is_ours, self._handler = weakref.ref(end), _python.PyOS_getsig(number)
        observer.undo.callback(self._release)

    def has_arrived(self) -> bool:
        """Asks how much the pipe holds, without letting go of the GIL."""
        waiting = ctypes.c_int()
        _python.ioctl(self._reading, ctypes.c_ulong(termios.FIONREAD), ctypes.byref(waiting))
        return waiting.value > 0

    def renew(self) -> None:
        """The program may have put the default back, as Lightning does after a fit."""
        if self._is_ours() and _python.PyOS_getsig(self.number) is _DEFAULT:
            just_set = _python.PyOS_setsig(self.number, self._handler)
            if just_set is not _DEFAULT:
                _python.PyOS_setsig(self.number, just_set)

    def _release(self) -> None:
        if not self._is_ours():
            return
        action = ctypes.create_string_buffer(512)  # a struct sigaction, only handed back
        _python.sigaction(self.number, None, action)
        was_replaced = _python.PyOS_getsig(self.number) != self._handler
        faulthandler.unregister(self.number)
        if was_replaced:
            _python.sigaction(self.number, action, None)


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None
        """The signal that is being held back."""
        self._held: list[_Held] = []
        self._pid, self._lifeline = os.getpid(), -1

    def watch(self, observer: Observer) -> None:
        pipes = {number: _pipe(observer) for number in _FATAL if _python.PyOS_getsig(number) is _DEFAULT}
        watched, self._lifeline = _pipe(observer)
        script = str(Path(__file__).with_name("signals_deadline.py"))
        descriptors = [watched, *(reading for reading, _ in pipes.values())]
        command = [sys.executable, "-I", "-S", script, *map(str, [self._pid, *descriptors])]
        start_detached(command, descriptors, quiet=True)
        observer.undo.callback(self._look)  # after the handlers have gone, so that no signal falls between
        self._held = [_Held(observer, number, *pipe) for number, pipe in pipes.items()]

    def check(self) -> None:
        """Call this often."""
        for each in self._held:
            each.renew()
        self._look()

    def announce_saving(self) -> None:
        """Earns more time before the deadline."""
        if self._held:
            os.write(self._lifeline, b"saving")

    def _look(self) -> None:
        if os.getpid() != self._pid:
            self.received = None
        elif not self.received:
            self.received = next((each.number for each in self._held if each.has_arrived()), None)


def _pipe(observer: Observer) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        observer.undo.callback(os.close, end)
    return ends


def block_for_fork() -> None:
    """Until a forked child has dropped our handlers, a signal to it would be taken for one to its parent."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FATAL)


def unblock_after_fork() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
