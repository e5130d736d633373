"""Runs the user's command as if we were not there: with our descriptors, each signal once, and its way of ending."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from torchflops.errors import TorchflopsError

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_ENDED = 0
_POLL_S = 0.05
_SAME_SIGNAL_S = 0.1


def held_signals() -> SimpleQueue[int]:
    """From now on they come here, and do not end us. One that is ignored, as under nohup, stays so."""
    received = SimpleQueue[int]()
    for number in _PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: received.put(number))
    return received


def wait_for_signal(seconds: float | None) -> None:
    with suppress(Empty):
        held_signals().get(timeout=seconds)


def run_command(
    command: list[str], reach: Callable[[int], None] | None = None, heard: list[int] | None = None, **options: Any
) -> int:
    """Its exit status, or minus the signal that ended it. `options` are Popen's.

    `reach` is for a tool that would act on the program's signals itself. The tool then gets none, and this all.
    `heard` gets the signals that came meanwhile.
    """
    received, witness = held_signals(), _witness()
    try:  # MPI and make hand descriptors down
        child = subprocess.Popen(command, close_fds=False, start_new_session=bool(reach), **options)
    except OSError as error:
        raise TorchflopsError(f"cannot run {command[0]}: {error.strerror}") from error

    def wait() -> None:
        child.wait()
        received.put(_ENDED)

    threading.Thread(target=wait, daemon=True).start()
    while True:
        with suppress(Empty):
            if (number := received.get(timeout=_POLL_S)) == _ENDED:
                break
            if heard is not None:
                heard.append(number)
            try:
                witness.wait(_SAME_SIGNAL_S)
                witness, pass_on = _witness(), reach
            except subprocess.TimeoutExpired:
                pass_on = reach or child.send_signal
            with suppress(OSError):
                if pass_on:
                    pass_on(number)
    witness.communicate()
    return child.wait()


def check_runnable(command: list[str]) -> None:
    if not shutil.which(command[0]):
        raise TorchflopsError(f"cannot run {command[0]}: it is not an executable file or a command on PATH")


def exit_as(status: int) -> NoReturn:
    """A shell stops a loop on Ctrl-C only if its child died of the signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would replace the command's
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)


def _witness() -> subprocess.Popen[bytes]:
    """A process that ends when it gets a signal.

    A terminal or a scheduler signals all processes of a job, and then the command has had its own. A second would
    cut its clean-up short. Only a signal that misses the witness was meant for us alone, and is passed on.
    """
    numbers = " ".join(str(each.value) for each in _PASSED_ON)
    return subprocess.Popen(["/bin/sh", "-c", f"trap exit {numbers}; read line"], stdin=subprocess.PIPE)
