"""All work over all time, for steps that come one by one."""

from torchflops.metering.figures import Row


class Totals:
    """Each figure is over the steps that have it."""

    def __init__(self) -> None:
        self.steps = self.uncounted = 0
        self.withheld: str | None = None
        """Why the last step without a count had none, or else the last without an MFU."""
        self._sums = {name: [0.0, 0.0] for name in (*_PER_STEP, *_RATES)}

    def add(self, row: Row) -> None:
        self.steps += 1
        self.uncounted += row["model_flops"] is None
        if row["mfu_withheld"] and (row["model_flops"] is None or not self.uncounted):
            self.withheld = row["mfu_withheld"]
        for name, sums in self._sums.items():
            if (value := row[name]) is not None:
                weight = 1 if name in _PER_STEP else row["step_us"]
                sums[0] += value * weight
                sums[1] += weight

    def figures(self) -> dict[str, float | None]:
        return {name: total / weight if weight else None for name, (total, weight) in self._sums.items()}


_PER_STEP, _RATES = ("model_flops", "step_us"), ("tflops", "mfu_pct", "tokens_per_second")
