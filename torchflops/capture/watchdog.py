"""Acts on a running program from outside it: at a time, at a budget, and when a scheduler ends it."""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchflops.capture.dynamo import never_compiled

_POLL_S = 0.01
_PATIENCE_S = 0.2
_NUDGE = signal.SIGURG  # ignored by default, and only ever simulated


def start_watchdog(undo: ExitStack, is_due: Callable[[], bool], act: Callable[[], None]) -> None:
    """Calls `act` while `is_due`: between two of the main thread's operators, or from here if that thread is waiting."""
    stopping = threading.Event()
    can_nudge = _handle(undo, _NUDGE, lambda _: act())

    def watch() -> None:
        due_since = None
        while not stopping.wait(_POLL_S):
            due_since = (due_since or time.monotonic()) if is_due() else None
            if due_since and can_nudge and time.monotonic() - due_since < _PATIENCE_S:
                _thread.interrupt_main(_NUDGE)
            elif due_since:
                act()

    undo.callback(stopping.set)
    threading.Thread(target=watch, name="torchflops-watchdog", daemon=True).start()


def save_when_terminated(undo: ExitStack, is_busy: Callable[[], bool], save: Callable[[], None]) -> None:
    """After saving, the signal does what it would have done. A program with its own handler ends in its own way."""

    def save_and_end(number: int) -> None:
        if is_busy():  # perhaps saving already
            threading.Timer(_PATIENCE_S, os.kill, (os.getpid(), number)).start()
            return
        signal.signal(number, signal.SIG_IGN)
        try:
            save()
        finally:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _handle(undo, signal.SIGTERM, save_and_end)


def _handle(undo: ExitStack, number: int, action: Callable[[int], None]) -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False

    @never_compiled
    def handler(number: int, _: Any) -> None:
        action(number)

    def restore() -> None:
        if signal.getsignal(number) is handler and threading.current_thread() is threading.main_thread():
            signal.signal(number, previous)

    previous = signal.signal(number, handler)
    undo.callback(restore)
    return True
