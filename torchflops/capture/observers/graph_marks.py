"""Marks each CUDA graph's capture and replays with its number, since a replay has no operators of its own."""

import itertools
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from torch.autograd import profiler

from torchflops.capture.data.readings import Deferred, Readings
from torchflops.capture.lines import mark_line
from torchflops.capture.marks import mark
from torchflops.capture.observers.budget import Budget
from torchflops.capture.observers.graphs import follow_graphs
from torchflops.capture.observers.observer import Observer
from torchflops.capture.steps.finder import StepFinder

_OPERATORS_PER_KERNEL = 2
_FEWEST_KERNELS = 16  # a small capture may fall between two of the budget's samples


@dataclass
class _Graph:
    name: str = "captured elsewhere"
    kernels: int = 200
    read_before: Sequence[Deferred] = ()
    read_after: Sequence[Deferred] = ()


def watch_graphs(
    observer: Observer,
    steps: StepFinder,
    budget: Budget,
    data: Observer,
    readings: Readings,
    profile_capture: Callable[[ExitStack], None],
) -> None:
    """`profile_capture` has the profiler run until its argument is closed."""
    serial, read = itertools.count(), data.guarded(readings.read_deferred)

    def on_capture(capture: ExitStack) -> _Graph:
        known = _Graph(str(next(serial)))
        profile_capture(capture)
        capture.enter_context(mark("capture", known.name))
        calls_before = budget.calls

        @capture.callback
        def describe() -> None:
            known.kernels = max((budget.calls - calls_before) // _OPERATORS_PER_KERNEL, _FEWEST_KERNELS)
            known.read_before, known.read_after = readings.end_capture()

        return known

    def on_replay(known: _Graph | None) -> Callable[[], None] | None:
        if not profiler._is_profiler_enabled:
            return None
        known, span = known or _Graph(), ExitStack()
        mark_line(sys._getframe())
        span.enter_context(mark("replay", known.name))
        budget.replayed += known.kernels
        read(known.read_before)
        span.callback(read, known.read_after)
        return span.close

    follow_graphs(observer, steps, on_capture, on_replay)
