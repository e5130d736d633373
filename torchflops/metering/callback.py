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

    def end_evaluation(self) -> None:
        if self._run and self._is_running:
            self._safely(self._run.step, None, True)

    def restart_step(self) -> None:
        if self._run and self._is_running:
            self._safely(self._run.restart_step)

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
    """A launcher may pickle it, and a library may copy it. The copy has a meter of its own."""

    def __init__(
        self, *, hardware: StrPath | None = None, mfu_peak: str | float | None = None, output: StrPath | None = None
    ) -> None:
        self._options: dict[str, Any] = {"hardware": hardware, "mfu_peak": mfu_peak, "output": output}
        self.meter = LoggedMeter(**self._options)

    def __getstate__(self) -> dict[str, Any]:
        return self._options

    def __setstate__(self, options: dict[str, Any]) -> None:
        Callback.__init__(self, **options)

    def _begin(self) -> None:
        self.meter.close()
        self.meter.start()
