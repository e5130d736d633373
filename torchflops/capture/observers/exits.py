"""Saves before the calls with which a program ends itself without its exit handlers."""

import os
import signal
from collections.abc import Callable

from torchflops.capture.observers.observer import Observer

_HARMLESS = {0, signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH}
_STOPPING = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
REPLACED = "The program replaced itself with another."


def ended_by(number: int) -> str:
    return f"The program was ended early by {signal.Signals(number).name}."


def ended_with(cause: str) -> str:
    return f"The program ended early with {cause}."


def watch_exits(observer: Observer, save: Callable[[str | None], None]) -> None:
    """`save` gets the reason if the end is an early one."""

    def on_signal(number: int, is_to_us: bool = True) -> None:
        if not is_to_us or number not in set(signal.Signals) - _HARMLESS - _STOPPING:
            return
        if signal.getsignal(number) == signal.SIG_DFL and number not in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
            save(ended_by(number))

    observer.before(os, "_exit", lambda status: save(ended_with("os._exit") if status else None))
    observer.before(os, "abort", lambda: save(ended_by(signal.SIGABRT)))
    for name in ("execv", "execve"):
        observer.before(os, name, lambda path, *_, **__: save(REPLACED) if os.access(path, os.X_OK) else None)
    observer.before(os, "kill", lambda pid, number: on_signal(number, pid in (os.getpid(), 0, -os.getpgrp())))
    observer.before(os, "killpg", lambda group, number: on_signal(number, group in (0, os.getpgrp())))
    observer.before(signal, "raise_signal", on_signal)
