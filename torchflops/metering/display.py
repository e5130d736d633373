"""The live line and the summary of `torchflops meter`. In a job, rank 0 shows them."""

import os
import shlex
import time
from collections import defaultdict
from contextlib import suppress

from torchflops.analysis.reports import formatting
from torchflops.capture.processes.startup import stderr
from torchflops.errors import plural, say
from torchflops.metering.figures import Row
from torchflops.metering.totals import Totals

_REDRAW_S = 0.5
# Makes room below, saves the cursor, and goes down and erases; then goes to a column, writes dimly, and goes back.
_LINE_BELOW = "\x1bD\x1bM\x1b7\x1bD\x1b[2K\x1b[{column}G\x1b[2m{text}\x1b[22m\x1b8"


class Display:
    def __init__(self, quiet: bool) -> None:
        self._quiet, self._world_size = quiet, 1
        self._stages: defaultdict[str | None, Totals] = defaultdict(Totals)
        self._recent: Totals = Totals()
        self._drawn_at, self._is_drawn = 0.0, False

    def add(self, row: Row) -> None:
        if self._quiet or row["rank"]:
            return
        self._world_size = row["world_size"]
        self._stages[row["stage"]].add(row)
        if row["stage"] == "train" or "train" not in self._stages:
            self._recent.add(row)
            if time.monotonic() > self._drawn_at + _REDRAW_S:
                self._draw(f"torchflops: step {row['step']:,}: {_described(self._recent)}")
                self._drawn_at, self._recent = time.monotonic(), Totals()

    def clear(self) -> None:
        if self._is_drawn:
            self._draw("")

    def sum_up(self, output: str) -> None:
        self.clear()
        whose = f"rank 0 of {self._world_size}, " * (self._world_size > 1)
        for stage, totals in sorted(self._stages.items(), key=lambda each: each[0] != "train"):
            steps = plural(totals.steps, "evaluation" if stage == "eval" and "train" in self._stages else "step")
            say(f"{whose}{stage or 'other'}: {steps}, {_described(totals)}", stderr())
            if totals.withheld and (totals.figures()["mfu_pct"] is None or totals.uncounted):
                subject = f"no count for {totals.uncounted:,} of them" if totals.uncounted else "no MFU"
                say(f"  {subject}: {totals.withheld}", stderr())
        if self._stages:
            say(f"for slow stretches and a plot: torchflops analyze {shlex.quote(output)}", stderr())

    def _draw(self, text: str) -> None:
        """Below the cursor and to the right, where it is least in the way of the program's output and its bars."""
        with suppress(OSError):  # it is no terminal
            width = os.get_terminal_size(terminal := stderr()).columns or 80
            if self._world_size > 1 or os.tcgetpgrp(terminal) == os.getpgrp():  # or else it is in the background
                text = text[: width - 1]
                os.write(terminal, _LINE_BELOW.format(column=width - len(text), text=text).encode())
                self._is_drawn = bool(text)


def _described(totals: Totals) -> str:
    figures = totals.figures()
    parts = (
        figures["step_us"] and f"{formatting.time(figures['step_us'])} each",
        figures["tflops"] and formatting.flop_rate(figures["tflops"]),
        figures["mfu_pct"] and f"MFU {formatting.percent(figures['mfu_pct'])}",
        figures["tokens_per_second"] and f"{figures['tokens_per_second']:,.0f} tokens/s",
    )
    return ", ".join(each for each in parts if isinstance(each, str))
