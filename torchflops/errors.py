"""What the package raises and warns with, and the wording of messages."""

import os
import re
from contextlib import suppress
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class TorchflopsError(Exception):
    """Bad input. The message names the cause; the command line prints it and exits with 2."""


class ForeignFileError(TorchflopsError):
    """Valid JSON that is no PyTorch trace, such as an earlier report."""


class NameTakenError(TorchflopsError):
    """Another program wrote an output first. Ours is saved under the name that the message gives."""


class WrongResultError(Exception):
    """A benchmarked GEMM gave a wrong result. `report` has the whole run, without a throughput for those cases."""

    def __init__(self, message: str, report: Any) -> None:
        super().__init__(message)
        self.report = report


class TorchflopsWarning(UserWarning):
    """A recording is shorter or emptier than its author may expect."""


def plural(number: int, noun: str, several: str | None = None) -> str:
    """`1 kernel`, `2,048 kernels`."""
    return f"{number:,} {noun if number == 1 else several or noun + 's'}"


def printable(text: str) -> str:
    """Control characters from a trace must not reach a terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def say(message: str, descriptor: int = 2) -> None:
    """Straight to the descriptor: a recorded program may have replaced `sys.stderr`, or be using it just now."""
    with suppress(OSError):
        os.write(descriptor, f"torchflops: {printable(message)}\n".encode(errors="backslashreplace"))
