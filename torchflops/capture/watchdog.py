"""A hidden thread that acts on a running program: at a time, at a budget, and at a signal. It also does all saving."""

import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from torchflops.capture.background import start_hidden
from torchflops.capture.observers.observer import never_compiled

_PATIENCE_S = 0.2
_pending: set[object] = set()  # Python holds no reference to a pending call's argument


class Watchdog:
    def __init__(self, is_due: Callable[[], bool], act: Callable[[], None], rest_s: Callable[[], float | None]) -> None:
        """Calls `act` while `is_due`: between two of the main thread's operators, or from here if that is waiting.

        Each look takes the GIL from the program, so `rest_s` says how long until the next, or None for `wake`.
        """
        self._rest_s = rest_s
        self._is_due, self._act, self._nudge = is_due, act, _Nudge(act)
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: int | None = None
        self.is_alive = True
        try:
            start_hidden(self._serve)
        except RuntimeError:  # Python 3.12 starts no thread in an exit handler
            self.is_alive = False

    def run(self, job: Callable[[], object]) -> None:
        """Runs the job out of reach of Ctrl-C. What a signal handler raises meanwhile is raised afterwards."""
        if not self.is_alive or threading.get_ident() == self._thread:
            job()
            return
        done, ended = threading.Lock(), False
        raised: list[BaseException] = []

        def run_and_tell() -> None:
            nonlocal ended
            try:
                job()
            except BaseException as error:
                raised.append(error)
            ended = True
            done.release()

        done.acquire()
        self._jobs.put(run_and_tell)
        while self.is_alive and not ended:
            try:
                done.acquire(timeout=1)
            except BaseException as error:
                raised.insert(0, error)
        if not ended:
            job()
        if raised:
            raise raised[0]

    def wake(self) -> None:
        self._jobs.put(lambda: None)

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        try:
            self._thread = threading.get_ident()
            self._watch()
        finally:
            self.is_alive = False

    def _watch(self) -> None:
        due_since = None
        while True:
            with suppress(Empty):
                if not (job := self._jobs.get(timeout=self._rest_s())):
                    return
                job()
            due_since = (due_since or time.monotonic()) if self._is_due() else None
            if due_since:
                self._nudge.send()
                if time.monotonic() - due_since > _PATIENCE_S:
                    self._act()


class _Nudge:
    """Has the main thread act at its next bytecode, without the signal handler that this usually takes.

    Python's pending calls take a C function. Testing this object's truth is one that passes exceptions on.
    """

    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act

    def send(self) -> None:
        if self not in _pending:
            _pending.add(self)
            ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self))

    @never_compiled
    def __bool__(self) -> bool:
        _pending.discard(self)
        self._act()
        return False
