"""Results go to stdout or a file; progress and warnings go to stderr."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from torchflops.errors import TorchflopsError, say
from torchflops.files import write_text

format_option = click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json"]),
    help="CSV and JSON hold unrounded numbers.  [default: table]",
)
hardware_option = click.option(
    "--hardware", metavar="NAME|FILE", help="Take the peaks from this device or device file."
)
trace_output = click.option(
    "--output", "-o", metavar="PATH", help="The trace, or a folder for each rank's.  [default: a time-stamped name]"
)
force_option = click.option("--force", is_flag=True, help="Replace an existing trace.")

PROGRAM_FOLLOWS = {"allow_interspersed_args": False}

_FORMAT_OF_SUFFIX = {
    ".txt": "table",
    ".csv": "csv",
    ".json": "json",
    ".html": "html",
    ".htm": "html",
    ".png": "plot",
    ".svg": "plot",
}
_UNLIMITED_WIDTH = 200


def as_list(_context: click.Context, _argument: click.Parameter, words: tuple[str, ...]) -> list[str]:
    return list(words)


def warn(notes: Iterable[str]) -> None:
    for note in notes:
        say(f"warning: {note}")


def chosen_format(asked: str | None, output: Path | None, allowed: tuple[str, ...]) -> str:
    implied = _FORMAT_OF_SUFFIX.get(output.suffix.lower()) if output else None
    if output and (implied not in allowed if implied or not asked else False):
        suffixes = ", ".join(suffix for suffix, name in _FORMAT_OF_SUFFIX.items() if name in allowed)
        raise TorchflopsError(f"cannot tell a format from the name {output}; end it with one of {suffixes}")
    if output and output.suffix.lower() in (".parquet", ".gz"):
        raise TorchflopsError(f"{output} is a name for a trace; `torchflops convert` writes those")
    if asked and implied and implied not in (asked, "table"):
        raise TorchflopsError(f"--format {asked} contradicts the name {output}")
    return asked or implied or "table"


def discard_stdout() -> None:
    """After a write has failed, or exiting would fail on the rest."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def emit(chunks: Iterable[str], output: Path | None = None) -> None:
    if output:
        write_text(output, chunks)
        say(f"wrote {output}")
    elif sys.stdout is None:
        raise TorchflopsError("cannot write to stdout: it is closed")
    else:
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
        try:
            sys.stdout.writelines(chunks)
            sys.stdout.flush()
        except OSError as error:
            discard_stdout()
            if not isinstance(error, BrokenPipeError):  # a reader that has seen enough changes no exit status
                raise TorchflopsError(f"cannot write to stdout: {error.strerror}") from error


def show(
    form: str | None,
    blocks: Callable[[], Any],
    table: Callable[[], Any],
    data: Callable[[], Any] | None,
    output: Path | None = None,
    page: Callable[[], str] | None = None,
) -> None:
    """The blocks for reading, the table as CSV, and as JSON the data or else the table's records."""
    from torchflops.analysis.render import export
    from torchflops.analysis.render.text import as_text

    if form == "html" and page:
        emit([page()], output)
    elif form == "csv":
        emit(export.csv_chunks(table()), output)
    elif form == "json":
        emit([export.json_text(data())] if data else export.json_chunks(table()), output)
    elif output or not (sys.stdout and sys.stdout.isatty()):
        emit([as_text(blocks(), _UNLIMITED_WIDTH), "\n"], output)
    else:
        emit([as_text(blocks(), shutil.get_terminal_size().columns, bold="NO_COLOR" not in os.environ), "\n"])


@contextmanager
def progress_bar(
    title: str, worth_it: Callable[[int], bool] = lambda _: True
) -> Iterator[Callable[[int, int], None] | None]:
    """Only on a terminal. It is drawn without a thread, because the work may fork or be timed."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    bars: list[Any] = []

    def update(done: int, total: int) -> None:
        if not bars and worth_it(total):
            from rich.console import Console
            from rich.progress import Progress

            bars.append(
                Progress(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
            )
            bars[0].start()
            bars[0].add_task(title, total=total)
        if bars and (100 * done // total > int(bars[0].tasks[0].percentage) or done == 1):
            bars[0].update(0, completed=done, refresh=True)

    try:
        yield update
    finally:
        for bar in bars:
            bar.stop()
