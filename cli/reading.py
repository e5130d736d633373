"""The options that choose what to read of a trace, and how to group it."""

import os
import re
import runpy
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from torchflops.cli import terminal
from torchflops.errors import TorchflopsError

if TYPE_CHECKING:
    from torchflops.api import MeterReport, Report

_Command = Callable[..., Any]
TABLE_ROWS = 40
_LARGE_FILE_BYTES = 2**23

formulas_option = click.option(
    "--formulas", multiple=True, type=Path, metavar="FILE", help="A Python file that calls torchflops.register_formula."
)
capture_option = click.option(
    "--capture",
    multiple=True,
    metavar="TRACE",
    help="Where the replayed CUDA graphs were captured: a file, folder or glob.",
)


def table_options(rows: int = TABLE_ROWS) -> Callable[[_Command], _Command]:
    """Which part of a trace to show, grouped how, and where."""
    options = [
        click.option(
            "--by", multiple=True, metavar="VIEW[,VIEW]", help="A table with a row for each; several views combine."
        ),
        click.option(
            "--depth",
            type=click.IntRange(1),
            metavar="N",
            help="With --by module: roll modules up to N parts of their paths.",
        ),
        click.option(
            "--fold/--no-fold",
            default=None,
            help="One row for repeated layers.  [default: in a table, not in CSV or JSON]",
        ),
        click.option(
            "--top",
            type=click.IntRange(0),
            default=rows,
            metavar="N",
            help="Rows in a table; 0 shows all. CSV and JSON always hold all.",
        ),
        click.option("--step", multiple=True, metavar="N[-M]", help="Only these steps; a list, or repeat it."),
        click.option("--label", multiple=True, metavar="NAME", help="Only work under this label; repeat for more."),
        terminal.format_option,
        click.option(
            "--output", "-o", type=_report_path, metavar="FILE", help="Write here; the extension picks the format."
        ),
    ]
    return lambda command: reduce(lambda each, option: option(each), reversed(options), command)


def _report_path(name: str) -> Path | None:
    return None if name in ("-", "/dev/stdout", "/dev/fd/1") else Path(name)


def folds(fold: bool | None, form: str | None) -> bool:
    return form not in ("csv", "json") if fold is None else fold


def read_report(
    traces: Sequence[str],
    steps: Sequence[str],
    labels: Sequence[str],
    hardware: str | None = None,
    mfu_peak: str | None = None,
    scheduler: str | None = None,
    capture: Sequence[str] = (),
) -> "Report | MeterReport":
    from torchflops.api import analyze

    with terminal.progress_bar("reading", is_long) as progress:
        report = analyze(
            traces,
            step=_steps(steps),
            label=labels,
            hardware=hardware,
            mfu_peak=mfu_peak,
            capture=capture,
            scheduler=scheduler,
            progress=progress,
        )
    terminal.warn(report.notes)
    return report


def without_blas_threads() -> None:
    """The analysis needs no BLAS, whose threads are slow to start. Call this before NumPy loads."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def is_long(total: int) -> bool:
    """`total` is the bytes of one file, or the number of a job's files."""
    return total > _LARGE_FILE_BYTES or 8 < total < 2**14


def _steps(texts: Sequence[str]) -> list[int]:
    steps: list[int] = []
    for text in ",".join(texts).split(",") if texts else ():
        found = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", text)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise TorchflopsError(f"--step takes numbers and ranges such as 3,5-8, not {text!r}")
        if len(span) > 10**6:
            raise TorchflopsError(f"--step takes ranges of up to a million steps, not {text!r}")
        steps += span
    return steps


def load_formulas(files: Sequence[Path]) -> None:
    for file in files:
        try:
            runpy.run_path(str(file))
        except Exception as error:
            raise TorchflopsError(f"cannot load formulas from {file}: {type(error).__name__}: {error}") from error
