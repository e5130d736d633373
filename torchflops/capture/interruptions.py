"""Tells the program's exceptions from ours."""

import signal
from traceback import walk_tb


def raise_if_the_programs(error: Exception) -> None:
    """Python runs a signal handler wherever the main thread is, so its timeout can surface in our code."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    if any(frame.f_code in codes for frame, _ in walk_tb(error.__traceback__)):
        raise error
