"""All that counts a process's work, attached at once."""

from collections.abc import Callable

from torchflops.capture.observers.compiler import EagerOnly
from torchflops.capture.steps.finder import StepFinder
from torchflops.metering.calls import Calls
from torchflops.metering.count import Count
from torchflops.metering.inductor import Inductor
from torchflops.metering.journal import Journal
from torchflops.metering.operators import Operators
from torchflops.metering.program import Program
from torchflops.metering.unwrapped import ForeignProducts, follow_regions, follow_triton


class Counter:
    def __init__(
        self,
        journal: Journal,
        steps: StepFinder,
        on_gpu_work: Callable[[], None],
        on_backward: Callable[[], None],
        on_return: Callable[[], None],
    ) -> None:
        self._journal, self._calls, eager = journal, Calls(on_gpu_work), EagerOnly()
        self._operators = Operators(journal, self._calls, eager)
        self._foreign = ForeignProducts(journal, self._calls)
        Program(journal, eager, steps, on_backward, on_return)
        Inductor(journal, self._calls)
        follow_triton(journal, self._calls)
        follow_regions(journal, self._calls)
        self._foreign.begin_step()

    def end_step(self) -> tuple[Count, Count]:
        """The step's own work, and that of the evaluations in it."""
        counts = self._journal.end_step(may_rest=not self._foreign.listens_in(self._journal.steps + 1))
        self._calls.forget()
        self._operators.find_new()
        self._foreign.begin_step()
        return counts
