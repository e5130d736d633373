"""Chooses how to count, and times the program at its own speed."""

import os
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from torchflops.command import run_command
from torchflops.counting.cpu import perf
from torchflops.counting.cpu.callgrind import Callgrind
from torchflops.counting.cpu.counts import Counts, trace_of
from torchflops.errors import TorchflopsError, say
from torchflops.trace import Trace

_LEAST_SLOWDOWN = 3


def count_on_cpu(command: list[str], routine: str | None, in_job: bool) -> tuple[Trace, int]:
    """With the exit status."""
    events = [] if routine else perf.working_events()
    with tempfile.TemporaryDirectory(prefix="torchflops-") as name:
        if events:
            start = time.perf_counter_ns()
            status = run_command(perf.counting(events, output := Path(name, "counts"), command))
            duration_ns, counts = time.perf_counter_ns() - start, perf.counts_in(output.read_text())
        else:
            tool = Callgrind(Path(name), routine)
            if in_job:
                raise TorchflopsError(
                    "a rank cannot run twice, as counting here needs; put the launcher inside: torchflops count "
                    "--device cpu -- mpirun ..."
                )
            counts, status, duration_ns = _in_two_runs(command, tool, Path(name, "input"))
    omissions = [f"The program ended with status {status}."] * bool(status)
    if routine:
        omissions.append(
            f"Only {routine} is counted, but the time is the whole program's, so its own rate is higher than this."
        )
    return trace_of(counts, routine or Path(command[0]).name, duration_ns, omissions), status


def _in_two_runs(command: list[str], tool: Callgrind, kept_input: Path) -> tuple[Counts, int, int]:
    """With the first run's status and nanoseconds."""
    say("the program runs twice: once for its time, and then under valgrind, 30 or more times slower")
    with _input_kept(kept_input) as stdin:
        status, duration_ns = _uninterrupted(command, stdin=stdin)
    computing_ns = min(duration_ns, 1e9 * os.times().children_user)
    with open(kept_input if kept_input.exists() else os.dup(0), "rb") as stdin:
        streams = {"stdin": stdin, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        second, slow_ns = _uninterrupted(tool.around(command), env=tool.environment, **streams)
    counts = tool.counts()
    if second != status or slow_ns < _LEAST_SLOWDOWN * computing_ns:
        sign = f"ended with status {second}, not {status}" if second != status else "ended far too soon"
        raise TorchflopsError(
            f"under valgrind the program {sign}, so it did other work. It must do the same twice in a row, with no "
            "time limit and no restart file."
        )
    return counts, status, duration_ns


def _uninterrupted(command: list[str], **options: Any) -> tuple[int, int]:
    """A run that a signal cut short cannot be set beside the other."""
    start, heard = time.perf_counter_ns(), list[int]()
    status = run_command(command, heard=heard, **options)
    if heard:
        say("interrupted, so nothing was counted")
        sys.exit(128 + heard[0])
    return status, time.perf_counter_ns() - start


@contextmanager
def _input_kept(copy: Path) -> Iterator[IO[bytes] | None]:
    """For the second run: a pipe or what is typed is copied, and a file is wound back."""
    mode = os.fstat(0).st_mode
    is_typed = False
    with suppress(OSError):
        is_typed = os.tcgetpgrp(0) == os.getpgrp()
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or is_typed:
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
