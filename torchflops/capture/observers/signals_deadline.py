"""Ends a program whose held-back signal goes unanswered, as when native code never lets go of the GIL.

Runs as a process of its own, with the program's id and its lifeline as arguments. Each line on the lifeline has the
mask of the signals that are held, and whether the program is saving. It closes when the recording ends.
"""

import os
import re
import select
import signal
import sys
import time
from contextlib import suppress

_POLL_MS = 250
_TO_ANSWER_S = 4
_TO_SAVE_S = 60


def _ignored_by(program: int) -> int:
    with open(f"/proc/{program}/status", "rb") as status:
        found = re.search(rb"SigIgn:\s*(\w+)", status.read())
    return int(found[1], 16) if found else 0


def main(program: int, lifeline: int) -> None:
    news, held, is_saving, calm_at = select.poll(), 0, 0, time.monotonic()
    news.register(lifeline, select.POLLIN)
    while time.monotonic() < calm_at + (_TO_SAVE_S if is_saving else _TO_ANSWER_S):
        if news.poll(_POLL_MS):
            if not (lines := os.read(lifeline, 2**16).splitlines()):
                return
            held, is_saving = map(int, lines[-1].split())
        if not _ignored_by(program) & held:
            calm_at = time.monotonic()
    os.kill(program, signal.SIGKILL)
    cause = "its trace took too long to save" if is_saving else "native code kept it from saving its trace"
    print(f"torchflops: error: process {program} got a signal, and was killed because {cause}", file=sys.stderr)


if __name__ == "__main__":
    with suppress(OSError):
        main(*map(int, sys.argv[1:]))
