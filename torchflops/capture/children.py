"""Notices child processes that may run PyTorch work, which a profiler cannot see."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from multiprocessing.process import BaseProcess
from typing import Any

from torchflops.capture.patching import before

_RUNS_PYTHON = re.compile(r"(^|[/\s])(python[\d.]*|torchrun|mpirun|mpiexec|srun|accelerate|deepspeed)(\s|$)|\.py(\s|$)")
# torch's own compilers and data loaders start processes that do none of a model's arithmetic.
_HARMLESS_CALLERS = ("torch._inductor", "torch._dynamo", "torch.utils.data", "triton", "torchflops.parallel")


def watch_children(undo: ExitStack, found: list[str]) -> None:
    """Adds to `found` the ways in which children are started."""

    def notice(how: str) -> None:
        frame: Any = sys._getframe(2)
        while frame and not frame.f_globals.get("__name__", "").startswith(_HARMLESS_CALLERS):
            frame = frame.f_back
        if not frame and how not in found and not (how == "os.fork" and "multiprocessing" in found):
            found.append(how)

    def command(args: Any) -> None:
        if _RUNS_PYTHON.search(" ".join(map(str, args)) if isinstance(args, list | tuple) else str(args)):
            notice("a subprocess")

    before(undo, BaseProcess, "start", lambda _: notice("multiprocessing"))
    before(undo, os, "fork", lambda: notice("os.fork"))
    before(undo, os, "system", command)
    before(undo, subprocess.Popen, "__init__", lambda _, args=(), *__, **___: command(args))
