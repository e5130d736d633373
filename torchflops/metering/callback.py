"""What the callbacks for training libraries share."""

from typing import Any

from torchflops.files import StrPath
from torchflops.metering.figures import Row
from torchflops.metering.meter import Meter, warn
from torchflops.metering.totals import Totals


class LoggedMeter(Meter):
    """A meter that sums its training steps up between two logs, and keeps evaluations apart."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._totals, self._has_explained = Totals(), False
        self._rows.listeners.append(self._add)

    def restart(self) -> None:
        """Training that was interrupted has left it running."""
        self.close()
        self.start()
        assert self._run
        self._run.keeps_evaluations_apart, self._totals = True, Totals()

    def end_evaluation(self) -> None:
        if self._run and self._is_running:
            self._safely(self._run.step, None, True)

    def take_figures(self) -> dict[str, float]:
        """Of the training steps that have finished since it was last called. Loggers take no nulls."""
        if self._run:
            self._safely(self._run.collect)
        totals, self._totals = self._totals, Totals()
        if totals.uncounted and not self._has_explained:
            self._has_explained = True
            warn(f"Some steps have no FLOP count, so none is logged for them: {totals.withheld}")
        return {name: value for name, value in totals.figures().items() if value is not None}

    def _add(self, row: Row) -> None:
        if row["stage"] == "train" or row["model_flops"] is None:
            self._totals.add(row)


class Callback:
    def __init__(
        self, *, hardware: StrPath | None = None, mfu_peak: str | float | None = None, output: StrPath | None = None
    ) -> None:
        self.meter = LoggedMeter(hardware=hardware, mfu_peak=mfu_peak, output=output)
