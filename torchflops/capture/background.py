"""Threads, processes and files of ours that the program cannot see, wait for, or disturb."""

import fcntl
import os
import signal
from _thread import start_new_thread
from collections.abc import Callable, Sequence
from contextlib import suppress

_CLEAR_OF_THE_PROGRAMS = 64


def start_hidden(run: Callable[[], None]) -> None:
    """`threading.enumerate` does not list this thread, and the program's signals never land on it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_detached(command: Sequence[str], descriptors: Sequence[int], stderr: int) -> None:
    """No child of the program, and outside its process group. It outlasts a scheduler's SIGTERM to the whole job."""
    import subprocess  # not at the top, which every Python process under a plan would pay for

    subprocess.run(
        ["/bin/sh", "-c", 'trap "" TERM HUP USR1 USR2; "$@" &', "sh", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        pass_fds=descriptors,
        start_new_session=True,
        cwd="/",
    )


class Descriptor:
    """Takes over an open file. A program may close all descriptors and reuse their numbers, so each use checks."""

    def __init__(self, number: int) -> None:
        self._number = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, _CLEAR_OF_THE_PROGRAMS)
        os.close(number)
        self._file: os.stat_result | None = os.fstat(self._number)

    @property
    def number(self) -> int | None:
        with suppress(OSError):
            if self._file and os.path.samestat(self._file, os.fstat(self._number)):
                return self._number
        return None

    def write(self, data: bytes) -> None:
        if number := self.number:
            with suppress(OSError):
                os.write(number, data)

    def close(self) -> None:
        number, self._file = self.number, None
        if number:
            os.close(number)
