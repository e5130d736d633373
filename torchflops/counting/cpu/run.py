"""Chooses how to count, and times the program at its own speed."""

import os
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from torchflops.command import exit_as, run_command
from torchflops.counting.cpu import callgrind, perf
from torchflops.counting.cpu.counts import trace_of
from torchflops.errors import TorchflopsError, say
from torchflops.trace import Trace


def count_on_cpu(command: list[str], routine: str | None, in_job: bool) -> tuple[Trace, int]:
    """With the exit status."""
    events = [] if routine else perf.working_events()
    with tempfile.TemporaryDirectory(prefix="torchflops-") as folder:
        if events:
            status, duration_ns = _timed(perf.counting(events, output := Path(folder, "counts"), command))
            counts = perf.counts_in(output.read_text())
        else:
            callgrind.check_available()
            if in_job:
                raise TorchflopsError(
                    "a rank cannot run twice, as counting here needs; put the launcher inside: torchflops count "
                    "--device cpu -- mpirun ..."
                )
            say("the program runs twice: once for its time, and then under valgrind, 30 or more times slower")
            with _input_kept(again := Path(folder, "input")) as stdin:
                status, duration_ns = _timed(command, stdin)
            if status < 0:
                exit_as(status)
            with again.open("rb") if again.exists() else open(os.dup(0), "rb") as stdin:
                counts, second = callgrind.count(command, routine, stdin)
            if second != status:
                raise TorchflopsError(
                    f"the program ended with status {status} alone, but with {second} under valgrind, so the count "
                    "would be of other work. Can it run twice in a row?"
                )
    omissions = [f"The program ended with status {status}."] * bool(status)
    if routine:
        omissions.append(
            f"Only {routine} is counted, but the time is the whole program's, so its own rate is higher than this."
        )
    return trace_of(counts, routine or Path(command[0]).name, duration_ns, omissions), status


def _timed(command: list[str], stdin: IO[bytes] | None = None) -> tuple[int, int]:
    start = time.perf_counter_ns()
    return run_command(command, stdin=stdin), time.perf_counter_ns() - start


@contextmanager
def _input_kept(copy: Path) -> Iterator[IO[bytes] | None]:
    """For the second run: a pipe is copied, and a file is wound back."""
    mode = os.fstat(0).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        # tee writes to its output first, so that is the copy: it then holds all that the program has read.
        with copy.open("wb") as kept:
            reading, writing = os.pipe()
            tee = subprocess.Popen(
                ["tee", f"/dev/fd/{writing}"], stdout=kept, stderr=subprocess.DEVNULL, pass_fds=[writing]
            )
        os.close(writing)
        with tee, open(reading, "rb") as stdin:
            try:
                yield stdin
            finally:
                tee.kill()
    else:
        position = os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        yield None
        if position is not None:
            os.lseek(0, position, os.SEEK_SET)
