"""`torchflops.Meter`."""

import operator
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist

from torchflops.analysis.devices.choice import choose_hardware
from torchflops.analysis.metrics.mfu import ReferencePeak
from torchflops.capture.interruptions import raise_if_the_programs
from torchflops.capture.observers.observer import never_compiled
from torchflops.errors import TorchflopsError, TorchflopsWarning, say
from torchflops.files import StrPath
from torchflops.meter_file import COLUMNS
from torchflops.metering.csv_file import Appender, checked_name
from torchflops.metering.figures import Figures, Row, together, withdrawn
from torchflops.metering.run import Run
from torchflops.names import declared_count

if TYPE_CHECKING:
    import pandas as pd

HISTORY_STEPS = 100_000
_WAIT_AT_CLOSE_S, _COMPARED_STEPS = 30, 64
_WHOLE_NUMBERS = ("model_flops", "tokens")
_TEXTS = ("stage", "flops_basis", "mfu_withheld")
_values_of = operator.itemgetter(*COLUMNS)


class _Rows:
    """Apart from the meter, so that the observers do not keep a forgotten meter alive."""

    def __init__(self, output: str | None) -> None:
        self.kept: deque[tuple[Any, ...]] = deque(maxlen=HISTORY_STEPS)
        self.latest: Row = {}
        self.listeners: list[Callable[[Row], None]] = []
        self.file = Appender(output, warn) if output else None

    def add(self, row: Row) -> None:
        self.latest = row
        self.kept.append(_values_of(row))
        if self.file:
            self.file.write(row)
        for listener in self.listeners:
            listener(row)

    def withdraw(self, first_step: int) -> None:
        stale = list(map(withdrawn, takewhile(lambda row: row["step"] >= first_step, self.newest())))
        for _ in stale:
            self.kept.pop()
        self.kept.extend(map(_values_of, reversed(stale)))
        self.latest = stale[0] if stale else self.latest
        if self.file:
            self.file.withdraw(first_step)

    def close(self, run: Run) -> None:
        run.detach()
        if self.file:
            self.file.close()

    def newest(self) -> Iterator[Row]:
        return (dict(zip(COLUMNS, each, strict=True)) for each in reversed(self.kept))


class Meter:
    """Gives the FLOPs, time, TFLOP/s, MFU and tokens/s of every step of a run, without a profiler.

    `hardware` and `mfu_peak` are as in `analyze`. With `output`, each step is appended to that CSV.
    """

    def __init__(
        self, *, hardware: StrPath | None = None, mfu_peak: str | float | None = None, output: StrPath | None = None
    ) -> None:
        self._figures = Figures(None if hardware is None else choose_hardware(hardware), ReferencePeak.of(mfu_peak))
        self._rows = _Rows(None if output is None else checked_name(output))
        self._options: dict[str, Any] = {"hardware": hardware, "mfu_peak": mfu_peak, "output": output}
        self._run: Run | None = None
        self._is_running = self._has_failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as a launcher makes for each rank, has the options and no steps."""
        return partial(type(self), **self._options), ()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, *_: object) -> None:
        self._close(0 if kind else _WAIT_AT_CLOSE_S)

    def start(self) -> Self:
        """Begins the first step. After `close`, it goes on with the next."""
        if self._is_running:
            raise TorchflopsError("this meter is already running")
        number = self._run.number if self._run else 0
        self._run, self._is_running = Run(self._figures, self._rows.add, warn, self._rows.withdraw), True
        self._run.number, self._release = number, weakref.finalize(self, self._rows.close, self._run)
        return self

    @never_compiled
    def step(self, tokens: int | torch.Tensor | None = None) -> dict[str, Any]:
        """Ends a step. Returns the latest one that the GPU has finished, or `{}`; it never waits.

        `tokens` is this step's number, or a tensor whose sum that is. Without it, the model's input gives it.
        """
        if not (self._run and self._is_running):
            raise TorchflopsError("this meter is not running; use it in a `with` block, or call start()")
        self._safely(self._run.step, _checked_tokens(tokens))
        return dict(self._rows.latest)

    def close(self) -> None:
        """Stops counting. It lets the GPU finish the last steps, so that `history` is whole."""
        self._close(_WAIT_AT_CLOSE_S)

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each finished step: the last 100,000."""
        import pandas as pd

        if self._run:
            self._safely(self._run.collect)
        table = pd.DataFrame(list(self._rows.kept), columns=list(COLUMNS), dtype=object)
        kinds = dict.fromkeys(COLUMNS, "float64") | dict.fromkeys(("step", "rank", "world_size"), "int64")
        return table.astype(kinds | dict.fromkeys(_WHOLE_NUMBERS, "Int64") | dict.fromkeys(_TEXTS, "object"))

    def across_ranks(self, group: Any = None) -> dict[str, Any]:
        """The whole job's figures for the latest step that all ranks have finished. It is a collective."""
        ranks = [own := {row["step"]: row for row in reversed(list(islice(self._rows.newest(), _COMPARED_STEPS)))}]
        if dist.is_available() and dist.is_initialized():
            dist.all_gather_object(ranks := [own] * dist.get_world_size(group), own, group)
        shared = [step for step in own if all(step in each for each in ranks)]
        return together([each[shared[-1]] for each in ranks]) if shared else {}

    def _close(self, wait_s: float) -> None:
        if self._run and self._is_running:
            self._is_running = False
            self._safely(self._run.close, wait_s)
            self._release()

    def _safely(self, function: Callable[..., object], *args: object) -> None:
        try:
            function(*args)
        except Exception as error:
            raise_if_the_programs(error)
            self._rows.latest = {}
            if not self._has_failed:
                self._has_failed = True
                warn(f"The meter could not time a step ({type(error).__name__}: {error}).")


def _checked_tokens(tokens: Any) -> int | torch.Tensor | None:
    if tokens is None or isinstance(tokens, torch.Tensor):
        return tokens
    try:
        return declared_count(tokens)
    except (TypeError, ValueError, OverflowError):
        raise TorchflopsError(f"tokens must be a tensor or a number that is not negative, not {tokens!r}") from None


def warn(message: str) -> None:
    try:
        warnings.warn(message, TorchflopsWarning, stacklevel=2)
    except TorchflopsWarning:  # the program makes errors of warnings, and must go on
        say(f"warning: {message}")
