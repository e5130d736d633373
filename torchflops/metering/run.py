"""Meters one process: ends its steps, and makes a row of each that has finished."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakSet

import torch

from torchflops.capture.data.readings import Reading
from torchflops.capture.observers.observer import Observer
from torchflops.capture.observers.ranks import watch_ranks
from torchflops.capture.steps.finder import StepFinder
from torchflops.capture.steps.series import EVALUATION, Stamp, StepSeries
from torchflops.capture.steps.workload import Workload
from torchflops.capture.window import MANUAL, MODULE, OPTIMIZER, Window
from torchflops.errors import plural
from torchflops.launcher import launchers_place
from torchflops.metering.clock import Clock, Ended, time_ns
from torchflops.metering.count import NOTHING, Count
from torchflops.metering.counter import Counter
from torchflops.metering.figures import STALE, Figures, Row
from torchflops.metering.journal import Journal

_ENDLESS = 2**62
_running: WeakSet["Run"] = WeakSet()


class _NoWorkload(Workload):
    def add_call(self, callee: object, inputs: list[object]) -> None:
        pass


class _Series(StepSeries):
    """It leaves no mark, which a recording beside the meter would take for its own."""

    def __init__(
        self, on_start: Callable[[], None], on_end: Callable[[Stamp | None, Sequence[Stamp | None]], None], source: str
    ) -> None:
        self.source, self.number, self._on_start, self._on_end = source, 0, on_start, on_end

    def mark_start(self) -> None:
        if self.source == OPTIMIZER and not self.number:  # whichever source comes to mark the steps
            self._on_start()

    def end_step(
        self, work: tuple[int, int], ended: Stamp | None, pauses: Sequence[Stamp | None] = (), mark: bool = True
    ) -> int:
        if self.source != EVALUATION:
            self._on_end(ended, pauses)
        self.number += 1
        return self.number

    def _mark(self, category: str) -> None:
        pass


class Run:
    def __init__(
        self,
        figures: Figures,
        on_row: Callable[[Row], None],
        warn: Callable[[str], None],
        on_stale: Callable[[int], None],
        steps_from: str | None = MANUAL,
    ) -> None:
        """`on_stale` gets the first step whose count may have been wrong. Without `steps_from` it finds the steps."""
        self._figures, self._on_row, self._warn, self._on_stale = figures, on_row, warn, on_stale
        self._failures: list[str] = []
        self._observer = Observer("The meter has stopped counting", self._failures)
        self._clock, self._journal = Clock(self._finish), Journal(self._observer, self._after_stale)
        window = Window(steps=_ENDLESS, steps_from=steps_from)
        self._steps = StepFinder(
            window, lambda _: None, partial(_Series, self._on_first_call, self._end), _NoWorkload()
        )
        place = launchers_place()
        self.rank, self.world_size, self.number = place.rank, place.world_size, 0
        self._tokens: int | Reading | None = None
        self._counter: Counter | None = None
        self._returned: tuple[Stamp, int] | None = None
        self._stale = range(0)
        self.keeps_evaluations_apart = self._is_apart = self._has_warned = False
        self._finds_steps = steps_from != MANUAL
        self._observer.attach(self._attach)
        self._clock.restart()
        _running.add(self)

    @property
    def is_capturing(self) -> bool:
        return self._steps.capturing

    def step(self, tokens: int | torch.Tensor | None = None, is_apart: bool = False) -> None:
        """An evaluation that is apart takes the number of the next step."""
        if self.is_capturing:
            return
        if isinstance(tokens, torch.Tensor):
            self._tokens = self._journal.readings.read([tokens], lambda each: {"tokens": [each.sum(dtype=torch.int64)]})
        else:
            self._tokens = tokens
        self._is_apart = is_apart
        self._steps.advance(MANUAL)

    def collect(self) -> None:
        if not self.is_capturing:
            self._clock.collect()

    def close(self, wait_s: float) -> None:
        if self._finds_steps and self._observer.active and not self.is_capturing:
            self._observer.guarded(self._end_what_is_open)()
        self.detach()
        self._clock.wait(wait_s)

    def detach(self) -> None:
        self._observer.detach()

    def _attach(self, observer: Observer) -> None:
        watch_ranks(observer, lambda rank, world: vars(self).update(rank=rank, world_size=world))
        self._counter = Counter(self._journal, self._steps, self._on_gpu_work, self._on_backward, self._on_return)
        if self._finds_steps:
            observer.undo.callback(self._warn_of_failure)

    def _on_first_call(self) -> None:
        """The program's start-up is no part of its first step."""
        if self._finds_steps and not self.number:
            self._counts()
            self._clock.restart()

    def _on_gpu_work(self) -> None:
        if not self.is_capturing:
            self._clock.on_gpu_work()

    def _on_backward(self) -> None:
        if self.world_size > 1 and not self.is_capturing:
            self._clock.on_backward()

    def _on_return(self) -> None:
        """Nothing ends a program's last call but its return."""
        if self._steps.source == MODULE and not self.is_capturing:
            self._returned = Stamp.now(), self._journal.log.calls

    def _end_what_is_open(self) -> None:
        steps = self._steps
        if steps.last_step_is_open:
            returned = self._returned and self._returned[1] == self._journal.log.calls and self._returned[0]
            self._end(returned or None, ())
        elif steps.source == OPTIMIZER:
            steps.evaluations.end_pass()
            self._add_evaluation(self._counts()[1], steps.evaluations.pauses)

    def _counts(self) -> tuple[Count, Count]:
        try:
            if self._counter and self._observer.active:
                return self._counter.end_step()
        except Exception as error:
            self._observer.step_aside(error)
        self._warn_of_failure()
        return NOTHING._replace(spoiled=self._failures[0] if self._failures else "the meter was closed"), NOTHING

    def _end(self, at: Stamp | None, pauses: Sequence[Stamp | None]) -> None:
        count, evaluation = self._counts()
        if self._steps.source == OPTIMIZER or (self.keeps_evaluations_apart and count.signs.trains):
            kept = self._add_evaluation(evaluation, pauses)
        else:
            count, kept = count if count.signs.trains else count.plus(evaluation), []
        tokens = count.tokens if self._tokens is None else self._tokens
        self._clock.end(self.number, count, tokens, at or Stamp.now(), kept)
        self.number, self._returned = self.number + (not self._is_apart), None
        self._clock.collect()

    def _add_evaluation(self, count: Count, pauses: Sequence[Stamp | None]) -> list[Stamp]:
        spans = list(filter(None, pauses)) if all(pauses) else []
        if spans:
            self._clock.add(self.number, count, count.tokens, spans)
        return spans

    def _finish(self, ended: Ended) -> None:
        count = ended.work.with_readings()
        count = count._replace(spoiled=STALE) if ended.step in self._stale else count
        row = self._figures.row(ended.step, count, time_ns(ended.spans), ended.known_tokens)
        own_ns = ended.own_spans and time_ns(ended.own_spans)
        row.update(own_us=own_ns / 1000 if own_ns else None, rank=self.rank, world_size=self.world_size)
        row["time"] = ended.unix_time
        self._on_row(row)

    def _after_stale(self, steps: int) -> None:
        self._stale = range(max(self.number - steps, 0), self.number)
        self._on_stale(self._stale.start)
        which = f"{plural(len(self._stale), 'step')} before step {self.number}"
        self._warn(f"The counts of the {which} may be wrong, and are withdrawn: {STALE}. It reuses that count no more.")

    def _warn_of_failure(self) -> None:
        if self._failures and not self._has_warned:
            self._has_warned = True
            self._warn(self._failures[0])


def _detach_all() -> None:
    for each in list(_running):
        each.detach()


os.register_at_fork(after_in_child=_detach_all)
