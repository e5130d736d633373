"""Holds back a signal that would kill the program until the trace is saved, unseen by the program.

The handler is libc's own `sigignore`, which takes the signal's number and has it ignored from then on. So it works on
any thread, even while Python waits in native code, and that the signal is now ignored is the sign that it came.
Python still reports the default handler, and one that the program sets replaces ours.
"""

import _signal
import ctypes
import faulthandler
import os
import signal
import sys
from pathlib import Path
from typing import Any

from torchflops.capture.background import Descriptor, start_detached
from torchflops.capture.observers.observer import Observer, never_compiled

# Not SIGINT or SIGQUIT, which libc's `system` ignores while it waits.
_HELD = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_DEFAULT, _IGNORED = 0, 1


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None
        """The signal that is being held back."""
        self._held: set[int] = set()
        self._lifeline: Descriptor | None = None
        self._pid, self._is_saving = os.getpid(), False

    def watch(self, observer: Observer, stderr: int) -> None:
        self._libc = ctypes.PyDLL(None)
        self._libc.signal.argtypes = [ctypes.c_int, ctypes.c_void_p]
        self._ours = ctypes.cast(self._libc.sigignore, ctypes.c_void_p).value
        watched, written = os.pipe()
        try:
            self._lifeline = Descriptor(written)
            observer.undo.callback(self._lifeline.close)
            script = str(Path(__file__).with_name("signals_deadline.py"))
            start_detached([sys.executable, "-I", "-S", script, str(self._pid), str(watched)], [watched], stderr)
        finally:
            os.close(watched)
        observer.undo.callback(self._release, *_HELD)
        set_handler, hold, release = _signal.signal, observer.guarded(self._hold), observer.guarded(self._release)

        def setting(number: Any, handler: Any, /) -> Any:
            release(number)
            try:
                return set_handler(number, handler)
            finally:
                hold(number)  # the program may have put the default back, as Lightning does after a fit

        observer.patch(_signal, "signal", never_compiled(setting))
        observer.before(faulthandler, "register", lambda signum, *_, **__: self._release(signum))
        self._hold(*_HELD)

    def check(self) -> None:
        """Call this often."""
        for number in tuple(self._held):
            handler, masks_others = self._action(number)
            if handler == _IGNORED and not masks_others and number in self._held:
                self.received = self.received or number
            elif handler != self._ours:
                self._forget(number)  # native code has taken it over

    def announce_saving(self) -> None:
        """Earns more time before the deadline."""
        self._is_saving = True
        self._tell_deadline()

    def _action(self, number: int) -> tuple[int, bool]:
        """The handler, and whether it has a mask: C's `signal` sets one, and `sigignore` does not."""
        words = (ctypes.c_ulong * 64)()
        self._libc.sigaction(number, None, words)
        return words[0], bool(words[1])

    def _hold(self, *numbers: int) -> None:
        for number in _HELD:
            if number in numbers and self._action(number)[0] == _DEFAULT:
                self._libc.signal(number, self._ours)
                self._held.add(number)
        self._tell_deadline()

    def _release(self, *numbers: int) -> None:
        self.check()
        for number in self._held.intersection(numbers):
            self._forget(number)
            if self._libc.signal(number, _DEFAULT) == _IGNORED:
                self.received = self.received or number

    def _forget(self, number: int) -> None:
        self._held.discard(number)
        self._tell_deadline()

    def _tell_deadline(self) -> None:
        if self._lifeline and os.getpid() == self._pid:
            self._lifeline.write(f"{sum(1 << number - 1 for number in self._held)} {self._is_saving:d}\n".encode())
