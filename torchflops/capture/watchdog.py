"""Acts on a running program from outside it: at a time, at a budget, and when a scheduler ends it."""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from torchflops.capture.dynamo import never_compiled
from torchflops.capture.patching import before

_POLL_S = 0.01
_PATIENCE_S = 0.2
_NUDGE = signal.SIGURG  # ignored by default, and only ever simulated


def start_watchdog(undo: ExitStack, is_due: Callable[[], bool], act: Callable[[], None]) -> None:
    """Calls `act` while `is_due`: between two of the main thread's operators, or from here if that is waiting."""
    stopping = threading.Event()
    can_nudge = _handle(undo, _NUDGE, act)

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


def on_sigterm(undo: ExitStack, action: Callable[[], None]) -> None:
    """Unless the program has its own handler, and so ends in its own way."""
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _handle(undo, signal.SIGTERM, action)


def before_sudden_ends(undo: ExitStack, save: Callable[[str | None], None]) -> None:
    """These end a program without its exit handlers. `save` gets the reason if the end is an early one."""

    def on_signal(number: int) -> None:
        if number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL) and signal.getsignal(number) in (
            signal.SIG_DFL,
            None,
        ):
            save(f"The program was ended early by {signal.Signals(number).name}.")

    before(undo, os, "_exit", lambda status: save("The program ended early with os._exit." if status else None))
    for name in ("execv", "execve"):
        before(undo, os, name, lambda *_: save("The program replaced itself with another, which was not recorded."))
    before(undo, os, "kill", lambda pid, number: on_signal(number) if pid == os.getpid() else None)
    before(undo, signal, "raise_signal", on_signal)


def die_of_sigterm() -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)  # from another thread, this runs the handler, which comes back here


def _handle(undo: ExitStack, number: int, action: Callable[[], None]) -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False

    @never_compiled
    def handler(*_: object) -> None:
        action()

    def restore() -> None:
        if signal.getsignal(number) is handler and threading.current_thread() is threading.main_thread():
            signal.signal(number, previous)

    previous = signal.signal(number, handler)
    undo.callback(restore)
    return True
