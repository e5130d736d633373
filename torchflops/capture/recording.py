"""`record`: runs the profiler over a window of a program, and saves the trace whatever happens to the program."""

import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from msgspec.structs import replace

from torchflops.analysis.join.attribution import attribute
from torchflops.analysis.reasons import lost_kernels_note
from torchflops.capture import children, compiled, threads, watchdog
from torchflops.capture.dynamo import never_compiled
from torchflops.capture.machine import with_machine
from torchflops.capture.op_counter import OperatorCounter
from torchflops.capture.patching import before
from torchflops.capture.pending import start_pending_recording
from torchflops.capture.session import OwnProfile, Session, check_no_profiler, joined
from torchflops.capture.step_finder import StepFinder
from torchflops.capture.window import DEFAULT_MAX_OPS, MANUAL, OPTIMIZER, Window
from torchflops.columns import Table
from torchflops.errors import TorchflopsError, TorchflopsWarning, counted
from torchflops.files import StrPath
from torchflops.launcher import Place, this_place, trace_path
from torchflops.parquet import write_parquet
from torchflops.trace import Trace

_running: list["Recording"] = []


def record(
    path: StrPath | None = None,
    *,
    schedule: Callable[[int], Any] | None = None,
    skip: int = 0,
    steps: int | None = None,
    delay: float = 0,
    seconds: float | None = None,
    max_ops: int | None = DEFAULT_MAX_OPS,
    steps_from: str | None = None,
    overwrite: bool = False,
) -> "Recording":
    """A context manager that records its block into a Parquet trace.

    The window is the whole block, or a `torch.profiler.schedule` driven by `recording.step()`, or `steps` steps
    after `skip`, or `seconds` after `delay`. After about `max_ops` operator calls the trace is saved as partial
    and the block runs on; None lifts that budget. `steps_from` is `manual`, `optimizer` or `module`, where the
    first of those that the program has would be the wrong one.
    """
    start_pending_recording()
    window, place = Window(schedule, skip, steps, delay, seconds, max_ops, steps_from), this_place()
    return Recording(trace_path(path, place, stem="torchflops", overwrite=overwrite), place, window, overwrite)


class Recording:
    path: Path
    """Where the trace is saved."""

    def __init__(
        self,
        path: Path,
        place: Place,
        window: Window,
        overwrite: bool,
        announce: Callable[[Path, Trace], None] | None = None,
        began: float | None = None,
        children_seen: Sequence[str] = (),
    ) -> None:
        self.path, self._place, self._window, self._overwrite = path, place, window, overwrite
        self._announce, self._began, self._children = announce, began, list(children_seen)
        self._undo, self._handlers = ExitStack(), ExitStack()
        self._lock, self._busy, self._pid = threading.RLock(), False, os.getpid()
        self._session: Session | None = None
        self._periods: list[Trace] = []
        self._opened_at: float | None = None
        self._opened_by: str | None = None
        self._entered = self._finished = self._ends_cycle = self._terminated = False
        self._untold: list[str] = []
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        if self._entered:
            raise TorchflopsError("a recording can be used once")
        for outer in [each for each in _running if each._announce]:
            outer._finish("The recording is partial: it stopped where the program called torchflops.record itself.")
        check_no_profiler()
        if _running:
            raise TorchflopsError("another recording is running, and torch allows one profiler at a time")
        _running.append(self)
        self._undo.callback(_running.remove, self)
        self._entered, self._began = True, self._began or time.monotonic()
        try:
            with self._exclusive():
                self._watch()
                if not self._window.delay:
                    self._follow(0)
        except BaseException:
            self._undo.close()
            self._handlers.close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        failed = kind and not (isinstance(error, SystemExit) and not error.code)
        self._finish(
            f"The program ended early with {kind.__name__}." if kind and failed else None, program_ended=not failed
        )
        self._handlers.close()
        if self._terminated:
            self._terminate()
        for note in self._untold:
            warnings.warn(note, TorchflopsWarning, stacklevel=2)
        if self._failure:
            raise self._failure

    @never_compiled
    def step(self) -> None:
        """Ends one step and begins the next, as `torch.profiler.profile.step` does."""
        if self._entered and not self._finished:
            self._steps.advance(MANUAL)
        elif self._entered and self._window.follows_steps and self._steps.source != MANUAL:
            self._untold = [
                f'The window closed on {self._steps.source} steps before step() was called; pass steps_from="manual".'
            ]

    def _watch(self) -> None:
        undo, window = self._undo, self._window
        self._visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._counter = OperatorCounter(window.max_ops) if window.max_ops else None
        self._steps = StepFinder(undo, window, self._on_step)
        children.watch_children(undo, self._children)
        self._python_threads = threads.watch_python_threads(undo)
        compiled.watch_graphs(undo, self._steps, self._profile_capture, self._counter)
        compiled.watch_triton(undo)
        before(undo, torch.autograd.profiler.profile, "_prepare_trace", self._give_way)
        watchdog.before_sudden_ends(undo, self._finish)
        watchdog.on_sigterm(self._handlers, self._on_sigterm)
        watchdog.start_watchdog(self._handlers, lambda: self._due() is not None, self._act_if_due)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """The lock keeps other threads out, and the flag keeps this thread's signal handlers out."""
        with self._lock:
            was_busy, self._busy = self._busy, True
            try:
                yield
            finally:
                self._busy = was_busy

    def _on_step(self, step: int) -> None:
        if self._window.follows_steps and os.getpid() == self._pid:
            with self._exclusive():
                if self._opened_by not in (None, self._steps.source) and not self._finished:
                    self._close(keep=False)  # it was opened by counting the wrong thing
                if not self._finished:
                    self._follow(step)

    def _follow(self, step: int) -> None:
        action = self._window.action(step)
        if self._ends_cycle or action == "NONE":
            self._close()
        self._ends_cycle = action == "RECORD_AND_SAVE"
        if action == "DONE":
            self._finish()
        elif action != "NONE":
            self._steps.timing = False
            self._session = self._session or Session()
            if action != "WARMUP" and not self._session.started:
                self._open(self._session)
                if step == 0 and not self._window.delay:
                    self._steps.mark_start(every_source=True)

    def _open(self, session: Session) -> None:
        session.start()
        self._opened_by = self._steps.source if self._window.skip else None
        self._opened_at = self._opened_at or time.monotonic()
        if self._counter:
            self._counter.start()

    def _close(self, keep: bool = True) -> None:
        session, self._session = self._session, None
        if self._counter:
            self._counter.stop()
        if session:
            started, trace = session.started, session.stop()
            self._periods += [trace] * (started and keep)

    def _profile_capture(self, until_captured: ExitStack) -> None:
        """A graph that is captured outside the window may be replayed inside it."""
        until_captured.enter_context(self._exclusive())
        if self._finished or (self._session and self._session.started):
            return
        self._steps.timing = False
        session, self._session = self._session or Session(), None
        session.start()

        @until_captured.callback
        def keep() -> None:
            trace = session.stop()
            self._periods.append(Trace(compiled.only_the_capture(trace.events), trace.metadata))

    def _due(self) -> Callable[[], None] | None:
        window, now = self._window, time.monotonic()
        if self._terminated:
            return self._terminate
        if self._finished:
            return None
        if self._opened_at is None:
            return (lambda: self._follow(0)) if window.delay and now >= (self._began or 0) + window.delay else None
        if self._counter and self._counter.calls >= (window.max_ops or 0):
            return lambda: self._finish(
                f"The recording is partial: it stopped at its budget of about {window.max_ops:,} operator "
                "calls, and the "
                "program ran on. Choose a window with --skip and --steps or --delay and --seconds, or raise --max-ops."
            )
        return self._finish if window.seconds and now >= self._opened_at + window.seconds else None

    def _act_if_due(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if not self._busy and (action := self._due()):
                    with self._exclusive():
                        action()
            finally:
                self._lock.release()

    def _on_sigterm(self) -> None:
        """If the trace is being saved just now, the watchdog ends the program afterwards."""
        self._terminated = True
        if os.getpid() != self._pid:
            watchdog.die_of_sigterm()
        self._act_if_due()

    def _terminate(self) -> None:
        self._finish("The program was ended early by SIGTERM.")
        watchdog.die_of_sigterm()

    def _give_way(self, profile: object) -> None:
        if not isinstance(profile, OwnProfile):
            self._finish(
                "The recording is partial: it stopped where the program started its own torch.profiler, since torch "
                "allows one at a time. Remove that profiler, or pass it to torchflops.analyze."
            )

    def _finish(self, why_partial: str | None = None, program_ended: bool = False) -> None:
        """Saves once. A failure to save is raised when the block ends, so that it does not end the program."""
        if os.getpid() != self._pid:
            return
        with self._exclusive():
            if self._finished:
                return
            self._finished = True
            try:
                with self._undo:
                    self._close()
                self._save(why_partial, program_ended)
            except TorchflopsError as error:
                self._failure = error

    def _save(self, why_partial: str | None, program_ended: bool) -> None:
        trace = joined(self._periods)
        self._periods.clear()
        events = self._steps.series.with_spans(trace.events, program_ended and self._steps.last_step_is_open)
        events = threads.with_pool_threads_apart(events, self._python_threads)
        recorded = set(events.name[events.category.isin("step")].map(int).values)
        notes = [*filter(None, [why_partial]), *self._gaps(events, len(recorded))]
        metadata = with_machine(trace.metadata, "record", self._place)
        trace = Trace(
            events, replace(metadata, complete=not notes, notes=notes, steps=self._steps.series.timings(recorded))
        )
        write_parquet(trace, self.path, overwrite=self._overwrite)
        lost = (
            len(attribute(trace).lost_launches) if trace.metadata.gpus else 0
        )  # the analysis finds these by itself, so the file need not say so
        trace.metadata.notes = notes + [lost_kernels_note(lost)] * bool(lost)
        if self._announce:
            self._announce(self.path, trace)
        else:
            self._untold = trace.metadata.notes

    def _gaps(self, events: Table, steps_recorded: int) -> Iterator[str]:
        window = self._window
        if self._opened_at is None:
            yield f"The trace is empty: the program ended before the window opened{self._why_never_opened()}"
        elif not events.category.isin("op", "kernel", "region", "memcpy").any():
            yield "The trace is empty: no PyTorch operator or GPU kernel ran in this process during the window."
        elif window.steps and steps_recorded < window.steps:
            yield (
                f"Only {steps_recorded} of {window.steps} steps were recorded. Steps are found from the optimizer, or "
                "from calls of the outermost module when there is none."
            )
        if self._children:
            yield (
                f"The program started child processes ({', '.join(self._children)}), and their work is not in "
                "this trace. "
                "Start each under `torchflops record` (with torchrun or mpirun), or call torchflops.record in it."
            )
        if torch.version.cuda and self._opened_at and os.environ.get("CUDA_VISIBLE_DEVICES") != self._visible_devices:
            yield (
                "CUDA_VISIBLE_DEVICES changed after the profiler had started CUDA, so it had no effect. Set it earlier."
            )

    def _why_never_opened(self) -> str:
        if self._window.delay:
            return ". Use a shorter --delay."
        if steps := self._steps.series.number:
            return f", after {counted(steps, 'step')}. Skip fewer."
        if self._steps.source == OPTIMIZER:
            return ": it has an optimizer that never stepped. Use --steps-from module."
        return ": no step was found. Use --delay and --seconds, or call recording.step()."
