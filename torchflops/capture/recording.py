"""`record`: a `with` block whose work, and whose child processes' work, is saved as traces."""

import os
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from torchflops.capture import recorder
from torchflops.capture.observers.exits import ended_with
from torchflops.capture.observers.observer import never_compiled
from torchflops.capture.processes import agent, family
from torchflops.capture.processes.plan import TOP, Plan, is_top
from torchflops.capture.saving.assembly import assembled, consumed
from torchflops.capture.saving.spool import Spool
from torchflops.capture.session import check_no_profiler
from torchflops.capture.steps.series import Timing
from torchflops.capture.window import DEFAULT_MAX_OPS, MANUAL, Window
from torchflops.errors import TorchflopsError, TorchflopsWarning, say
from torchflops.files import StrPath, checked_output
from torchflops.launcher import chosen_output, rank_path, this_place
from torchflops.trace import Trace
from torchflops.trace.metadata import StepTiming
from torchflops.trace.parquet import write_parquet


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
    return Recording(path, Window(schedule, skip, steps, delay, seconds, max_ops, steps_from), overwrite)


class Recording:
    def __init__(self, path: StrPath | None, window: Window, overwrite: bool) -> None:
        self._block = _Block(path, window, overwrite)
        self._recorder: recorder.Recorder | None = None
        self._environment = ExitStack()
        self._misplaced_window: list[str] = []

    @property
    def path(self) -> Path:
        """Where the trace is saved."""
        return self._block.path

    def __fspath__(self) -> str:
        """So that `analyze` takes it."""
        if not (self._recorder and self._recorder.finished and self.path.exists()):
            raise TorchflopsError("this recording has no trace yet: analyse it after its `with` block has ended")
        return os.fspath(self.path)

    def __enter__(self) -> Self:
        if self._recorder:
            raise TorchflopsError("a recording can be used once")
        agent.give_way("The recording is partial: it stopped where the program called torchflops.record itself.")
        check_no_profiler()
        if not all(each.finished for each in recorder.running):
            raise TorchflopsError("another recording is running, and torch allows one profiler at a time")
        for each in recorder.running:
            each.finish()  # it may still be timing steps
        plan = self._block.plan = replace(self._block.plan, began_s=time.time())
        for name, value in (plan.environment() | {TOP: str(os.getpid())}).items():
            self._environment.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        self._recorder = recorder.Recorder(plan.window, plan.folder, self._block, plan.began_s, stderr=2)
        try:
            self._recorder.take_census()
            self._recorder.attach(at_once=True)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        assert self._recorder
        failed = kind and not (isinstance(error, SystemExit) and not error.code)
        why_partial = ended_with(kind.__name__) if kind and failed else None
        with self._environment:
            try:
                self._recorder.finish(why_partial, program_ended=not failed, runs_on=True)
            finally:
                self._recorder.close()
        for note in self._block.notes + self._misplaced_window:
            warnings.warn(note, TorchflopsWarning, stacklevel=2)
        if (failure := self._block.failure) and failed:
            say(f"error: {failure}")  # the program's own exception is the one that it must see
        elif failure:
            raise failure

    @never_compiled
    def step(self) -> None:
        """Ends one step and begins the next, as `torch.profiler.profile.step` does."""
        if not self._recorder:
            return
        if not self._recorder.finished or self._recorder.steps.source == MANUAL:
            self._recorder.mark_step()
        elif self._recorder.window.follows_steps:
            source = self._recorder.steps.source
            self._misplaced_window = [
                f'The window closed on {source} steps before step() was called; pass steps_from="manual".'
            ]


class _Block:
    """The recorder's client. It writes the trace in this process, and keeps its messages for the block's end."""

    def __init__(self, path: StrPath | None, window: Window, overwrite: bool) -> None:
        place, outer = this_place(), None if is_top() else Plan.of_this_process()
        output = chosen_output(path, place, "torchflops")
        # Until Lightning's processes have met, those on its later nodes do not know their ranks.
        self._knows_place = place.world_size > 1 or "LOCAL_RANK" not in os.environ
        self.path = checked_output(rank_path(output, place), overwrite=overwrite or not self._knows_place)
        self.plan = Plan(output, window, overwrite, True, os.getpid(), place.world_size > 1, place.run_id)
        self._is_root = not outer
        if outer:
            self.plan = replace(self.plan, command_id=outer.command_id, in_job=outer.in_job, run_id=outer.run_id)
        self._written: Trace | None = None
        self.notes: list[str] = []
        self.failure: TorchflopsError | None = None

    def is_wanted(self) -> bool:
        return True

    def on_pause(self, calls: int) -> None:
        if calls >= min(recorder.NOTICEABLE_CALLS, self.plan.window.max_ops or recorder.NOTICEABLE_CALLS):
            say(recorder.PAUSE_MESSAGE)

    def deliver(self, spool: Spool, why_partial: str | None) -> None:
        try:
            with consumed(spool.folder):
                self._write(spool)
        except TorchflopsError as error:
            self.failure = error
        except OSError as error:
            self.failure = TorchflopsError(f"cannot write {self.path}: {error.strerror}")

    def add_timings(self, timings: list[Timing]) -> None:
        """The trace is whole without them, and the program may have moved it."""
        trace, self._written = self._written, None
        if trace and timings and self.path.exists():
            trace.metadata.steps += [StepTiming(*each) for each in timings]
            with suppress(TorchflopsError, OSError):
                write_parquet(trace, self.path, overwrite=True)

    def wait(self, seconds: float | None) -> bool:
        return True

    def _write(self, spool: Spool) -> None:
        plan, facts = self.plan, spool.facts
        place = family.place_of(plan, facts, self._is_root)
        if self._is_root and place.world_size == 1 and (others := family.relatives(plan)):
            facts.omissions.append(family.note_of_relatives(others))
        if not self._knows_place:
            self.path = rank_path(plan.output, place)
        trace = family.placed(assembled(spool.folder, facts), plan, facts, place, (plan.began_s, time.time()))
        write_parquet(trace, self.path, overwrite=plan.overwrite)
        self.notes, self._written = trace.metadata.notes, trace


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
