"""Keeps the log of the running step, and turns it into counts."""

import sys
import time
from collections.abc import Callable, Collection
from threading import RLock, get_ident
from types import FrameType
from typing import Any

import torch
from torch._C import _current_graph_task_id, is_grad_enabled
from torch._guards import CompileContext

from torchflops.capture.data.readings import Reading, Readings
from torchflops.capture.observers.observer import Observer
from torchflops.capture.steps.evaluation import is_in_function_forward
from torchflops.capture.steps.series import Stamp
from torchflops.metering.calls import Call
from torchflops.metering.count import NOTHING, Count
from torchflops.metering.log import BETWEEN, Entry, Graph, Log, Role, Scrutiny, Segment, next_node
from torchflops.metering.model_work import ModelWork, Work
from torchflops.metering.reuse import Reuse
from torchflops.metering.scrutiny import programs_frame

LONGEST_LOG = 50_000
_NO_NODE = -(2**62)


class Ending:
    """A span that has begun. Its end tells whether all went well."""

    __slots__ = ("_end", "_observer")

    def __init__(self, observer: Observer, end: Callable[[bool], object]) -> None:
        self._observer, self._end = observer, end

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if self._observer.active:
                self._end(kind is None)
        except Exception as error:
            self._observer.step_aside(error)


class Journal:
    def __init__(self, observer: Observer, on_stale: Callable[[int], None]) -> None:
        self.observer, self.on_stale = observer, on_stale
        self.log, self.readings = Log(BETWEEN, next_node()), Readings(for_trace=False)
        self.note = self.log.notes[-1].append
        self.rest: Callable[[Collection[str]], None] = lambda _: None
        self.reuse = Reuse(lambda operators: self.rest(operators), on_stale)
        self.owners: set[int] = set()
        """The threads that are inside a call whose count covers all that it does."""
        self.has_compiled = self.runs_compiled_graph = self.is_capturing = False
        self.drain: Callable[[bool], None] | None = None
        """Where products are learnt of afterwards: adds those since it was last called, or with False drops them."""
        self.steps = self.harmless_launches = 0
        self._began_ns, self._lock = time.perf_counter_ns(), RLock()
        self._side_work: set[Call | Graph] | None = None
        self._earlier, self._forward = (NOTHING, NOTHING), set[Call]()
        """Of a step that is too long for one log."""
        self._known: tuple[Log, ModelWork, Count, Count] | None = None

    def is_ignored(self) -> bool:
        """Whether this thread's calls are another's way of working, or the compiler's trials."""
        return get_ident() in self.owners or self.is_compiling()

    def is_compiling(self) -> bool:
        return self.has_compiled and not self.runs_compiled_graph and CompileContext.try_get() is not None

    def entry(self, call: Call | Graph) -> Entry:
        segment, gradients = len(self.log.segments) - 1, is_grad_enabled()
        in_function = not gradients and is_in_function_forward()
        if _current_graph_task_id() == -1:
            if not (gradients or in_function):
                return call, segment, "update" if self._is_in_optimizer() else "no gradients", None
            made = next_node() - 1 - self.log.first_node if in_function and self.has_compiled else None
            return call, segment, "forward", made
        node: Any = torch._C._current_autograd_node() if self.has_compiled else None
        own = node._sequence_nr() - self.log.first_node if type(node).__name__ == "CompiledFunctionBackward" else None
        return call, segment, "again" if gradients or in_function or _is_in_checkpoint() else "backward", own

    def _is_in_optimizer(self) -> bool:
        """One that calls the model itself, as L-BFGS does, also works between the model's calls."""
        caller = self.log.segments[-1].kind == "between" and programs_frame()
        return bool(caller and str(caller.f_globals.get("__name__")).startswith("torch.optim."))

    def add(self, call: Call | Graph, reading: Reading | dict[int, Reading] | None = None) -> None:
        if reading is not None:
            self.log.readings[len(self.log.others)] = reading
        self.log.others.append(self.entry(call))
        if len(self.log.others) > LONGEST_LOG:
            self.shorten()

    def add_afterwards(self, call: Call) -> None:
        """The mode that it ran in is not known, so its repeats are found as in compiled code."""
        kind = self.log.segments[-1].kind
        role: Role = "no gradients" if kind in ("between", "updated") else "forward"
        role = "backward" if kind == "backward" or _current_graph_task_id() != -1 else role
        self.log.others.append((call, len(self.log.segments) - 1, role, _NO_NODE))

    def running(self, call: Call | None, yields: bool = False, reading: Reading | None = None) -> Ending:
        """Counts a call that does not raise. One that `yields` does so only if no call inside it is seen."""
        if self.drain:
            self.drain(not self.is_ignored())
        log, thread = self.log, get_ident()
        size, products = log.calls + self.harmless_launches, len(log.products)
        began = Stamp.now() if call and call.needs_timing and not self.is_capturing else None
        if owns := not (yields or thread in self.owners):
            self.owners.add(thread)

        def end(went_well: bool) -> None:
            if owns:
                self.owners.discard(thread)
            if self.drain:
                self.drain(yields)
            if yields and log.calls + self.harmless_launches > size:
                self.reuse.never_for(log.products[products:])
            elif call and went_well:
                call.timings += [(began, Stamp.now())] if began else []
                self.add(call, reading)

        return Ending(self.observer, end)

    def begin(self, segment: Segment) -> None:
        if self.drain:
            self.drain(not self.is_ignored())
        with self._lock:
            segments, notes = self.log.segments, self.log.notes
            if (expected := self.reuse.expected) and expected.get(len(segments)) != (notes[-1], segment):
                self.reuse.before_unexpected(segment, self.log)
            segments.append(segment)
            notes.append([])
            self.note = notes[-1].append
        if len(segments) > LONGEST_LOG:
            self.shorten()

    def capturing(self, graph: Graph) -> Ending:
        """Nothing runs, so the calls go to the graph."""
        self.begin(self.log.segments[-1]._replace(given="capture"))
        around, self.is_capturing = self.log, True
        graph.log = self._open(Log(BETWEEN, around.first_node))

        def end(_: bool) -> None:
            if self.drain:
                self.drain(True)
            self.is_capturing = False
            self._open(around)
            graph.read_before, graph.read_after = self.readings.end_capture()

        self.reuse.wake(around)
        return Ending(self.observer, end)

    def shorten(self) -> None:
        """Keeps memory bounded in a step that never ends."""
        if not self.is_capturing:
            with self._lock:
                self.reuse.wake(self.log)
                main, evaluation = self._counts(self._open_next())
                self._earlier = main.with_readings(at_last=False), evaluation.with_readings(at_last=False)
                self._forward = forward if self._known and len(forward := self._known[1].forward) < 2**16 else set()

    def end_step(self, may_rest: bool) -> tuple[Count, Count]:
        """The step's own work, and that of the evaluations in it. `may_rest` is for the next step."""
        with self._lock:
            if self.drain:
                self.drain(True)
            began_ns, self._began_ns = self._began_ns, time.perf_counter_ns()
            self.reuse.after_step(self.log, self._began_ns - began_ns, may_rest)
            counts = self._counts(self._open_next())
            if self.reuse.wants_scrutiny and self._earlier[0] is NOTHING:
                self.log.scrutiny = Scrutiny()
            self._earlier, self._forward, self.steps = (NOTHING, NOTHING), set(), self.steps + 1
            return counts

    def _open(self, log: Log) -> Log:
        self.log, self.note = log, log.notes[-1].append
        return log

    def _open_next(self) -> Log:
        ended, last = self.log, self.log.segments[-1]
        self._open(Log(BETWEEN if last.kind in ("between", "updated") else last, next_node()))
        return ended

    def _counts(self, log: Log) -> tuple[Count, Count]:
        is_known = self._known and log.has_calls_of(self._known[0]) and not self._known[1].side_work
        if not (self._known and is_known) or self._forward:
            work = ModelWork(self._forward, self._side_work).add(log)
            self._known = log, work, _count(work.main, work.trains), _count(work.evaluation, False)
        _, work, main, evaluation = self._known
        self._side_work = work.side_work if work.trains else self._side_work
        tokens = log.tokens.get(True) or log.tokens.get(False)
        return (
            self._earlier[0].plus(_of_this_step(main, work.main, log, tokens)),
            self._earlier[1].plus(_of_this_step(evaluation, work.evaluation, log, log.tokens.get(None))),
        )


def _count(work: Work, trains: bool) -> Count:
    count = NOTHING._replace(signs=NOTHING.signs._replace(trains=True)) if trains else NOTHING
    return count.with_calls((call, call.work, times) for call, times in work.calls.items()) if work.calls else count


def _of_this_step(count: Count, work: Work, log: Log, tokens: int | None) -> Count:
    if not (work.reads or log.spoiled or tokens):
        return count
    found = [(call, log.readings.get(position), site) for call, position, site in work.reads]
    unread = tuple((call, each.get(site or 0) if isinstance(each, dict) else each) for call, each, site in found)
    return count._replace(unread=unread, spoiled=log.spoiled, tokens=tokens)


def _is_in_checkpoint() -> bool:
    """One repeats what it holds under no_grad too. A gradient's caller is autograd's engine."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__")) != "torch.autograd.graph":
        if module == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False
