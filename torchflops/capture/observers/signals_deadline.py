"""Ends a program whose held-back signal goes unanswered, as when native code never lets go of the GIL.

Runs as a process of its own, with the program's id, its lifeline and the signals' pipes as arguments. The lifeline
closes when the recording ends, and carries a word when the program begins to save.
"""

import os
import select
import signal
import sys

_TO_ANSWER_MS = 4_000
_TO_SAVE_MS = 30_000


def main(program: int, lifeline: int, *signals: int) -> None:
    anything, news = select.poll(), select.poll()
    for pipe in (lifeline, *signals):
        anything.register(pipe, select.POLLIN)
    news.register(lifeline, select.POLLIN)
    patience = _TO_ANSWER_MS
    while anything.poll() and news.poll(patience):
        if not os.read(lifeline, 64):
            return
        patience = _TO_SAVE_MS
    os.kill(program, signal.SIGKILL)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
