"""Every observer of a recording, with what the trace lacks without it."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch.autograd import profiler

from torchflops.capture.data.block_masks import BlockMasks
from torchflops.capture.data.readings import Readings
from torchflops.capture.lines import mark_line
from torchflops.capture.marks import mark
from torchflops.capture.observers.arguments import watch_operators
from torchflops.capture.observers.budget import Budget
from torchflops.capture.observers.callers import Callers
from torchflops.capture.observers.compiler import EagerOnly
from torchflops.capture.observers.cpp_kernels import watch_cpp_kernels
from torchflops.capture.observers.exits import watch_exits
from torchflops.capture.observers.first_work import watch_first_work
from torchflops.capture.observers.graph_marks import watch_graphs
from torchflops.capture.observers.importing import watch_imports
from torchflops.capture.observers.modules import watch_modules
from torchflops.capture.observers.observer import Observer
from torchflops.capture.observers.optimizers import watch_optimizers
from torchflops.capture.observers.ranks import watch_ranks
from torchflops.capture.observers.signals import Signals
from torchflops.capture.observers.threads import watch_threads
from torchflops.capture.observers.triton import watch_triton
from torchflops.capture.observers.triton_kernels import watch_triton_kernels
from torchflops.capture.steps.finder import StepFinder

_DATA_LOSS = "Masks and offsets were not read, so some counts are upper bounds"
_LINE_LOSS = "Operators have only their module's line"


class Observers:
    def __init__(self, notes: list[str], stderr: int) -> None:
        self._stderr, self._signals_were_held = stderr, False
        self.budget, self.readings = Budget(), Readings()
        self._notes, self._intercepting = notes, list[Observer]()
        self.rank_and_world: tuple[int, int] | None = None
        self._signals, self._thread_ids = Signals(), set[int | None]()
        self._callers = Callers()
        self._all: list[Observer] = []

        def observer(loss: str) -> Observer:
            self._all.append(Observer(loss, notes))
            return self._all[-1]

        self.first_work = observer("Recording began with torch's import, not with the first work")
        self.steps = observer("Steps were not marked")
        self._compiler = observer("Modules and steps were not followed, since torch.compile might have noticed")
        self._modules = observer("Module calls were not followed")
        self._optimizers = observer("Optimizer steps were not followed")
        self._graphs = observer("CUDA graphs were not followed")
        self._triton = observer("Compiled Triton kernels lack their arguments")
        self._triton_kernels = observer("Hand-written Triton kernels were not counted")
        self._data = observer(_DATA_LOSS)
        self.cpp_kernels = observer("Compiled C++ kernels were not marked")
        self._imports = observer("The time of imports may be taken for unseen arithmetic")
        self._threads = observer("Work that an operator hands to its pool threads may count twice")
        self._ranks = observer("The rank was not read from torch.distributed")
        self._counter = observer("The budget was judged by the process's memory, since operators were not counted")
        self._rivals = observer("A profiler of the program's own would not have been noticed")
        self._held_signals = observer("A signal would have ended the program without a trace")
        self._exits = observer("os._exit or exec would have ended the program without a trace")

    @property
    def python_threads(self) -> list[int] | None:
        return list(filter(None, self._thread_ids)) or None

    def watch_program(
        self,
        steps: StepFinder,
        programs: dict[str, dict[str, Any]],
        on_work: Callable[[], None],
        has_begun: Callable[[], bool],
        profile_capture: Callable[[ExitStack], None],
        on_profiler: Callable[[object], None],
    ) -> None:
        def on_compiled_call(function: int, frame: FrameType) -> None:
            if steps.is_outermost():
                on_work()
                given = frame.f_locals
                steps.on_compiled_call(function, [*given.get("args", ()), *given.get("kwargs", {}).values()])
            elif not has_begun():
                on_work()
            self._callers.on_compiled_call()
            mark_line(frame)

        def on_optimizer(optimizer: Any) -> None:
            mark_line(sys._getframe())
            self._callers.on_optimizer()
            steps.on_optimizer(optimizer)

        eager = EagerOnly()
        self._compiler.attach(eager.watch, on_compiled_call, steps.evaluations.on_return)
        self._modules.attach(watch_modules, eager, steps, self._callers, on_work, has_begun)
        self._optimizers.attach(watch_optimizers, eager, on_optimizer)
        self._graphs.attach(watch_graphs, steps, self.budget, self._data, self.readings, profile_capture)
        self._triton.attach(
            watch_triton, self._data.guarded(BlockMasks(self.readings, lambda: steps.series.number).on_kernel)
        )
        self._triton_kernels.attach(watch_triton_kernels, programs)
        self.cpp_kernels.attach(watch_cpp_kernels)
        self._imports.attach(watch_imports)
        self._threads.attach(watch_threads, self._thread_ids)
        self._ranks.attach(watch_ranks, lambda *place: setattr(self, "rank_and_world", place))
        self._counter.attach(self.budget.watch)
        self._rivals.attach(Observer.before, profiler.profile, "_prepare_trace", on_profiler)

    def mark_line(self) -> None:
        self._modules.guarded(mark_line)(sys._getframe())

    def watch_first_work(self, on_work: Callable[[], None], on_cuda: Callable[[], None]) -> bool:
        return self.first_work.attach(watch_first_work, on_work, on_cuda).active

    def read_arguments(self, wanted: bool) -> None:
        """Only while the profiler runs. The wait for the first work has its kernels in the same place."""
        while self._intercepting:
            self._intercepting.pop().detach()
        if wanted and not self.first_work.active:
            with mark("bookkeeping"):
                self._intercepting.append(Observer(_DATA_LOSS, self._notes).attach(watch_operators, self.readings))
                self._intercepting.append(Observer(_LINE_LOSS, self._notes).attach(self._callers.watch))

    def watch_exits(self, save: Callable[[str | None], None]) -> None:
        self._exits.attach(watch_exits, save)

    def hold_signals(self) -> None:
        """Only once there is something to save."""
        if not self._signals_were_held:
            self._signals_were_held = True
            self._held_signals.attach(self._signals.watch, self._stderr)

    @property
    def holds_signals(self) -> bool:
        return self._signals_were_held and self._held_signals.active

    def signal_received(self) -> int | None:
        self._held_signals.guarded(self._signals.check)()
        return self._signals.received

    def announce_saving(self) -> None:
        self._held_signals.guarded(self._signals.announce_saving)()

    def detach_from_program(self, but_for_steps: bool = False) -> None:
        for_steps = self.steps, self._compiler, self._modules, self._optimizers, self._graphs, self._rivals
        for each in self._all:
            if each not in (self._held_signals, self._exits, *for_steps * but_for_steps):
                each.detach()

    def release_signals(self) -> None:
        """One that has arrived is still reported, and any later one acts by itself."""
        self._held_signals.detach()

    def detach_all(self) -> None:
        self.read_arguments(False)
        for each in self._all:
            each.detach()
