"""Runs the user's command as if we were not there: with our descriptors, each signal once, and its way of ending."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NoReturn

from torchflops.errors import TorchflopsError

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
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


def run_command(command: list[str]) -> int:
    """Its exit status, or minus the signal that ended it."""
    received, witness = held_signals(), _witness()
    try:
        child = subprocess.Popen(command, close_fds=False)  # MPI and make hand descriptors down
    except OSError as error:
        raise TorchflopsError(f"cannot run {command[0]}: {error.strerror}") from error
    while child.poll() is None:
        with suppress(Empty):
            number = received.get(timeout=_POLL_S)
            try:
                witness.wait(_SAME_SIGNAL_S)
            except subprocess.TimeoutExpired:
                with suppress(PermissionError):
                    child.send_signal(number)
            else:
                witness = _witness()
    witness.communicate()
    return child.returncode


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
