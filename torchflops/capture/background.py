"""Threads and processes of ours that the program cannot see, wait for, or interrupt."""

import signal
import subprocess
from _thread import start_new_thread
from collections.abc import Callable, Sequence


def start_hidden(run: Callable[[], None]) -> None:
    """`threading.enumerate` does not list this thread, and the program's signals never land on it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        start_new_thread(run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_detached(command: Sequence[str], descriptors: Sequence[int], *, quiet: bool) -> None:
    """No child of the program, and outside its process group. It outlasts a scheduler's SIGTERM to the whole job."""
    subprocess.run(
        ["/bin/sh", "-c", 'trap "" TERM HUP; "$@" &', "sh", *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL if quiet else None,
        pass_fds=descriptors,
        start_new_session=True,
        cwd="/",
    )
