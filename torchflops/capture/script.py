"""Runs a script or module as `python` would, and starts recording when it first calls torch.

Nothing here imports torch or NumPy before the program does, so the environment that it sets up still applies.
"""

import atexit
import os
import runpy
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from torchflops.capture import pending
from torchflops.capture.children import watch_children
from torchflops.capture.patching import when_imported
from torchflops.capture.window import Window
from torchflops.errors import TorchflopsError
from torchflops.launcher import Place

_COMPUTING_PACKAGES = ("torch", "cupy", "triton", "numba")
_PROFILERS = ("cProfile", "_lsprof")


class ScriptRecorder:
    def __init__(
        self, path: Path, place: Place, window: Window, overwrite: bool, announce: Callable[[Path, Any], None]
    ) -> None:
        self._arguments = path, place, window, overwrite, announce, time.monotonic()
        self._waiting, self._lock, self._pid = ExitStack(), threading.Lock(), os.getpid()
        self._recording: Any = None
        self._children: list[str] = []
        self._error: BaseException | None = None

    def run(self, program: str, arguments: list[str], is_module: bool) -> None:
        """Ends as the program does. The trace is saved at exit, after the program's threads have ended."""
        self._wait_for_first_call()
        atexit.register(self._save)
        sys.argv = [program, *arguments]
        try:
            _execute(program, is_module)
        except Exception as error:
            self._error, frames = error, error.__traceback__
            while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.exit(1)
        except BaseException as error:
            self._error = error
            raise
        finally:
            # A program that never called torch gets its empty trace now: at exit, Python starts no more threads.
            if all(each.daemon or each is threading.main_thread() for each in threading.enumerate()):
                self._start()

    def _wait_for_first_call(self) -> None:
        """Starting the profiler starts CUDA, and many programs set CUDA_VISIBLE_DEVICES after their imports."""

        def on_call(frame: FrameType, event: str, function: Any) -> None:
            if self._lock.locked():
                sys.setprofile(None)
            elif event in ("call", "c_call"):
                owner = frame.f_globals.get("__name__") if event == "call" else _module_of(function)
                replaces_us = event == "c_call" and (
                    owner in _PROFILERS or (function is sys.setprofile and frame.f_globals is not globals())
                )
                computes = str(owner).partition(".")[0] in _COMPUTING_PACKAGES and not _importing_a_library(frame)
                if replaces_us or computes:
                    self._start()

        def listen(_: ModuleType) -> None:
            if sys.getprofile() not in (None, on_call):
                self._start()
                return
            sys.setprofile(on_call)
            threading.setprofile(on_call)
            self._waiting.callback(lambda: sys.setprofile(None) if sys.getprofile() is on_call else None)
            self._waiting.callback(threading.setprofile, None)

        watch_children(self._waiting, self._children)
        pending.starters.append(self._start)
        when_imported(self._waiting, "torch", listen)
        when_imported(self._waiting, "cupy", listen)

    def _start(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        self._waiting.close()
        pending.starters.clear()
        if os.getpid() == self._pid:
            from torchflops.capture.recording import Recording

            self._recording = Recording(*self._arguments, self._children).__enter__()
            atexit.register(self._save)  # now before torch's own handlers

    def _save(self) -> None:
        atexit.unregister(self._save)
        error = self._error
        try:
            self._start()
            if self._recording:
                self._recording.__exit__(error and type(error), error, None)
        except TorchflopsError as failure:
            print(f"torchflops: error: {failure}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(2)


def _module_of(function: Any) -> str | None:
    return getattr(function, "__module__", None) or type(getattr(function, "__self__", None)).__module__


def _importing_a_library(frame: FrameType | None) -> bool:
    while frame:
        code, name = frame.f_code, frame.f_globals.get("__name__")
        is_library = "-packages" in code.co_filename or str(name).split(".")[0] in (*_COMPUTING_PACKAGES, "torchflops")
        if code.co_name == "<module>" and name != "__main__" and is_library:
            return True
        if code.co_name == "_handle_fromlist" or (code.co_name == "__getattr__" and name == "torch"):
            return True
        frame = frame.f_back
    return False


def _execute(program: str, is_module: bool) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program))
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    elif os.path.isdir(program):
        runpy.run_path(program, run_name="__main__")
    else:
        main = sys.modules["__main__"] = ModuleType("__main__")
        path = main.__file__ = os.path.abspath(program)
        main.__loader__ = SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))
