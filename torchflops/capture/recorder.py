"""Runs the profiler over a window of this process, with its observers, and spools the result whatever happens."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

from torchflops.capture.machine import process_facts
from torchflops.capture.observers import first_work
from torchflops.capture.observers.exits import ended_by
from torchflops.capture.observers.observer import Observer
from torchflops.capture.observers.roster import Observers
from torchflops.capture.periods import Periods
from torchflops.capture.saving.spool import Spool
from torchflops.capture.session import end_inherited_session
from torchflops.capture.steps.finder import StepFinder
from torchflops.capture.steps.series import StepSeries, Timing
from torchflops.capture.watchdog import Watchdog
from torchflops.capture.window import MANUAL, MODULE, OPTIMIZER, TIMED_AFTERWARDS_S, TIMED_AFTERWARDS_STEPS, Window
from torchflops.errors import plural

_POLL_S = 0.01
_POLL_WHILE_WRITING_S = 0.1
NOTICEABLE_CALLS = 20_000  # saving these takes half a second
_WRITING_AFTER_A_SIGNAL_S = 10  # the writer goes on by itself afterwards
PAUSE_MESSAGE = "saving the trace; the program waits meanwhile"
running: list["Recorder"] = []


class Client(Protocol):
    """Whom a recorder works for: a `with` block, or the command line."""

    def is_wanted(self) -> bool:
        """Asked when the process begins to compute."""

    def on_pause(self, calls: int) -> None:
        """The program is about to wait while this many operator calls are saved."""

    def deliver(self, spool: Spool, why_partial: str | None) -> None:
        """Turns the spool into a trace, or begins to. It never raises."""

    def add_timings(self, timings: list[Timing]) -> None:
        """Of the steps after the window. It is called once after `deliver`, and never raises."""

    def wait(self, seconds: float | None) -> bool:
        """Whether the trace is on disk, after waiting this long for it."""


class Recorder:
    def __init__(self, window: Window, beside: Path, client: Client, began_s: float, stderr: int) -> None:
        """A delay counts from `began_s`."""
        self.window, self.finished = window, False
        self._client, self._began_s, self._spool = client, began_s, Spool(beside)
        self._lock, self._busy = threading.RLock(), False
        self.steps = StepFinder(window, self._on_step)
        self._observers = Observers(self._spool.facts.notes, stderr)
        self._periods = Periods(self._spool, self._observers)
        self._watchdog: Watchdog | None = None
        self._opened_at: float | None = None
        self._opened_by: StepSeries | None = None
        self._ends_cycle = self._abandoned = False
        self._timed_until_s: float | None = None
        self._steps_left_to_time = TIMED_AFTERWARDS_STEPS
        self._visible_devices: str | None = None

    @property
    def has_begun(self) -> bool:
        return self._watchdog is not None

    def take_census(self) -> None:
        """Spares the first step a walk of the heap, if its model already exists."""
        self._observers.steps.guarded(self.steps.census.refresh)()

    def attach(self, at_once: bool) -> None:
        """Recording begins at once, or else when the process begins to compute."""
        running.append(self)
        self._observers.watch_program(
            self.steps,
            self._spool.facts.triton_programs,
            self.on_work,
            lambda: self.has_begun,
            self._profile_capture,
            self._give_way,
        )
        if at_once or not self._observers.watch_first_work(self.on_work, self._begin):
            self._begin()

    def on_work(self) -> None:
        if not self._spool.facts.has_computed:
            self._begin()
            self._spool.facts.has_computed = True

    def mark_step(self) -> None:
        self._observers.mark_line()
        self._observers.steps.guarded(self.steps.advance)(MANUAL)

    def finish(self, why_partial: str | None = None, *, program_ended: bool = False, runs_on: bool = False) -> None:
        """Saves once. The program waits until the profile is in the spool."""
        with self._exclusive():
            self._end_timing()
            if not self.finished:
                self.finished = True
                if number := self._observers.signal_received():
                    why_partial, program_ended, runs_on = ended_by(number), False, False
                    self._periods.gpu_may_be_stuck = True
                self._uninterrupted(partial(self._save, why_partial, program_ended, runs_on))

    def close(self) -> None:
        """After `finish`: waits for the trace, and leaves nothing behind."""
        try:
            if not self._abandoned:
                self._wait_for_the_trace()
        finally:
            self.abandon()
            if number := self._observers.signal_received():
                os.kill(os.getpid(), number)

    def abandon(self) -> None:
        self.finished = self._abandoned = True
        self._observers.detach_all()
        watchdog, self._watchdog = self._watchdog, None
        if watchdog:
            watchdog.close()
        if self in running:
            running.remove(self)

    def disown(self) -> None:
        """In a forked child, which has neither our threads nor any use for its parent's recording."""
        self._lock, self._watchdog = threading.RLock(), None
        self._periods.disown()
        self._abandoned, self._timed_until_s = True, None
        self.close()

    def _begin(self) -> None:
        with self._exclusive(), ExitStack() as afterwards:
            if self._watchdog or self.finished:
                self._observers.first_work.detach()
                return
            afterwards.callback(lambda: self._observers.read_arguments(self._periods.is_recording))
            afterwards.callback(self._observers.first_work.detach)  # until then, it holds other threads' work back
            if not self._client.is_wanted():
                self.abandon()
                return
            self._watchdog = Watchdog(lambda: self._due() is not None, self._act_if_due, self._rest_s)
            self._observers.watch_exits(self._before_sudden_end)
            if time.time() >= self._began_s + self.window.delay:
                self._follow(0)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """The lock keeps other threads out, and the flag keeps out the watchdog's nudge of this one."""
        with self._lock:
            was_busy, self._busy = self._busy, True
            try:
                yield
            finally:
                self._busy = was_busy

    def _uninterrupted(self, job: Callable[[], object]) -> None:
        self._watchdog.run(job) if self._watchdog else job()

    def _on_step(self, step: int) -> None:
        if self.finished:
            self._steps_left_to_time -= 1
            if self._steps_left_to_time < 0:
                self.finish()
            return
        if self.window.follows_steps and self._watchdog:
            with self._exclusive():
                miscounted = self._opened_by not in (None, self.steps.series)
                if miscounted and not self.finished and self.window.action(step) != "RECORD":
                    self._uninterrupted(self._periods.discard)
                    self._opened_at = self._opened_by = None
                if not self.finished:
                    self._follow(step)
        if self._periods.left_cupti and self.window.rests_at(step):
            with self._exclusive():
                if self._periods.left_cupti and not self.finished:
                    self._uninterrupted(lambda: self.steps.time_steps(self._periods.detach_cupti()))

    def _follow(self, step: int) -> None:
        action = self.window.action(step)
        if action == "DONE":
            self.finish(runs_on=True)
            return
        if self._periods.is_open and (self._ends_cycle or action == "NONE"):
            self._uninterrupted(self._periods.stop)
        self._ends_cycle = action == "RECORD_AND_SAVE"
        if action != "NONE":
            self.steps.time_steps(False)
            self._periods.prepare()
            if action != "WARMUP" and not self._periods.is_recording:
                self._open(step)

    def _open(self, step: int) -> None:
        watchdog = self._watchdog if self._watchdog and self._watchdog.is_alive else None
        if watchdog:
            self._observers.hold_signals()
        self._periods.start()
        self._opened_by = self.steps.series if self.window.skip else None
        if self._opened_at is None:
            self._opened_at, self._visible_devices = time.time(), os.environ.get("CUDA_VISIBLE_DEVICES")
        if watchdog:
            watchdog.wake()
        if step == 0 and not self.window.delay:
            self._observers.steps.guarded(self.steps.mark_start)(every_source=True)

    def _profile_capture(self, until_captured: ExitStack) -> None:
        """A graph that is captured outside the window may be replayed inside it. Nothing may stop in a capture."""
        until_captured.enter_context(self._exclusive())
        if not (self.finished or self._periods.is_recording):
            self.steps.time_steps(False)
            self._periods.start()
            until_captured.callback(self._uninterrupted, partial(self._periods.stop, only_a_capture=True))

    def _due(self) -> Callable[[], None] | None:
        window, now = self.window, time.time()
        if self._observers.signal_received():
            return self._die
        if self._timed_until_s:
            return self._end_timing if now >= self._timed_until_s else None
        if self.finished:
            is_written = self._observers.holds_signals and not self._busy and self._client.wait(0)
            return self._release_signals if is_written else None
        if self._opened_at is None:
            return partial(self._follow, 0) if window.delay and now >= self._began_s + window.delay else None
        if window.max_ops and self._observers.budget.calls >= window.max_ops:
            return partial(
                self.finish,
                f"The recording is partial: it stopped at its budget of about {window.max_ops:,} operator calls, and "
                "the program ran on. Choose a window with --skip and --steps or --delay and --seconds, or raise "
                "--max-ops.",
                runs_on=True,
            )
        is_over = window.seconds and now >= self._opened_at + window.seconds
        return partial(self.finish, runs_on=True) if is_over else None

    def _rest_s(self) -> float | None:
        if self.finished:
            return _POLL_WHILE_WRITING_S if self._observers.holds_signals or self._timed_until_s else None
        if self._opened_at or self._observers.holds_signals:
            return _POLL_S
        return max(self._began_s + self.window.delay - time.time(), _POLL_S) if self.window.delay else None

    def _act_if_due(self) -> None:
        # A program that has been killed must not run on, so its main thread waits here for whoever is saving.
        is_dying = bool(self._observers.signal_received()) and threading.get_ident() == threading.main_thread().ident
        if self._lock.acquire(blocking=is_dying):
            try:
                if not self._busy and (action := self._due()):
                    with self._exclusive():
                        action()
            finally:
                self._lock.release()

    def _die(self) -> None:
        try:
            self.finish()
        finally:
            self.close()

    def _before_sudden_end(self, why_partial: str | None) -> None:
        self.finish(why_partial)
        self._wait_for_the_trace()

    def _wait_for_the_trace(self) -> None:
        seconds = _WRITING_AFTER_A_SIGNAL_S if self._observers.signal_received() else None
        self._uninterrupted(partial(self._client.wait, seconds))

    def _release_signals(self) -> None:
        self._observers.release_signals()
        if self._observers.signal_received():
            self._die()

    def _give_way(self, profile: object) -> None:
        if not self._periods.owns(profile):
            end_inherited_session()
            self.finish(
                "The recording is partial: it stopped where the program started its own torch.profiler, since torch "
                "allows one at a time. Remove that profiler, or pass it to torchflops.analyze."
            )

    def _save(self, why_partial: str | None, program_ended: bool, runs_on: bool) -> None:
        self._observers.announce_saving()
        if self._periods.is_recording and not program_ended:
            self._client.on_pause(self._observers.budget.calls)
        self._periods.stop()
        self._spool.facts.marked_cpp_kernels = self._observers.cpp_kernels.active
        self._observers.detach_from_program(but_for_steps=True)
        self._spool.facts.omissions += filter(None, [why_partial, self._why_empty(), self._late_environment()])
        describe = Observer("The trace lacks its steps and the process's details", self._spool.facts.notes)
        describe.guarded(self._describe)(program_ended)
        self._client.deliver(self._spool, why_partial)
        is_undisturbed = runs_on and self._periods.left_cupti and self._periods.detach_cupti()
        self._timed_until_s = time.time() + TIMED_AFTERWARDS_S
        if is_undisturbed and self.steps.series.number and not program_ended:
            self.steps.time_steps(True)
        else:
            self._end_timing()

    def _end_timing(self) -> None:
        """Steps are timed for a while after the window, since the program's pace may differ from that before."""
        if self._timed_until_s:
            self._timed_until_s, timings = None, list[Timing]()
            self._observers.steps.guarded(lambda: timings.extend(self.steps.take_timings()))()
            self._observers.detach_from_program()
            self._uninterrupted(partial(self._client.add_timings, timings))

    def _describe(self, program_ended: bool) -> None:
        facts, series = self._spool.facts, self.steps.series
        facts.rank_and_world, facts.python_threads = self._observers.rank_and_world, self._observers.python_threads
        facts.step_source, facts.steps_wanted = series.source, self.window.steps
        if self.steps.missed_calls:
            facts.notes.append("Module calls, and steps, were not followed while another thread ran compiled code.")
            facts.step_source, facts.first_step = None if self.steps.source == MODULE else series.source, 1
        facts.open_step = series.number if program_ended and self.steps.last_step_is_open else None
        facts.step_timings, facts.process = self.steps.take_timings(), process_facts()

    def _why_empty(self) -> str | None:
        never_opened = "The trace is empty: the program ended before the window opened"
        if self._opened_at is not None:
            return None
        if not self.has_begun:
            return "The trace is empty: this process called no module, ran no product and used no GPU."
        if self.window.delay:
            return f"{never_opened}. Use a shorter --delay."
        if steps := self.steps.series.number:
            return f"{never_opened}, after {plural(steps, 'step')}. Skip fewer."
        if self.steps.source == OPTIMIZER:
            return f"{never_opened}: it has an optimizer that never stepped. Use --steps-from module."
        return f"{never_opened}: no step was found. Use --delay and --seconds, or call recording.step()."

    def _late_environment(self) -> str | None:
        changed = self._opened_at and os.environ.get("CUDA_VISIBLE_DEVICES") != self._visible_devices
        if changed and first_work.could_start_cuda():
            return (
                "CUDA_VISIBLE_DEVICES changed after the profiler had started CUDA, so it had no effect. Set it earlier."
            )
        return None


def _after_fork_in_child() -> None:
    for recorder in running[:]:
        recorder.disown()


os.register_at_fork(after_in_child=_after_fork_in_child)
