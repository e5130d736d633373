"""Notes which threads are Python's, to tell them from the pool threads that help inside an operator."""

import _thread
import threading
from collections.abc import Callable
from typing import Any

from torchflops.capture.observers.observer import Observer


def watch_threads(observer: Observer, found: set[int | None]) -> None:
    """`found` fills with the system's numbers for them."""
    start, start_bare = threading.Thread.start, _thread.start_new_thread

    def noted_start(thread: threading.Thread) -> None:
        start(thread)
        found.add(thread.native_id)

    def noted_bare_start(function: Callable[..., object], *arguments: Any) -> int:
        def run(*args: Any, **kwargs: Any) -> None:
            found.add(threading.get_native_id())
            function(*args, **kwargs)

        return start_bare(run if callable(function) else function, *arguments)

    found.update([threading.get_native_id()], (thread.native_id for thread in threading.enumerate()))
    observer.patch(threading.Thread, "start", noted_start)
    observer.patch(_thread, "start_new_thread", noted_bare_start)
