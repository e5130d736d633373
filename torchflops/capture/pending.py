"""`torchflops record` starts at the program's first call into torch, or into us."""

from collections.abc import Callable

starters: list[Callable[[], None]] = []


def start_pending_recording() -> None:
    while starters:
        starters.pop()()
