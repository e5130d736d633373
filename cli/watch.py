"""`watch`."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from torchflops.cli import terminal
from torchflops.cli.terminal import PROGRAM_FOLLOWS, as_list, format_option, hardware_option
from torchflops.errors import TorchflopsError, say
from torchflops.files import checked_output


@click.command(context_settings=PROGRAM_FOLLOWS)
@click.argument("command", nargs=-1, callback=as_list, metavar="[-- COMMAND [ARGS]...]")
@click.option(
    "--output",
    "-o",
    "outputs",
    multiple=True,
    type=Path,
    metavar="FILE",
    help="Append samples to a .csv, or put the summary in a .json or .txt.",
)
@click.option("--seconds", type=float, help="Without a command, stop after this long.")
@click.option("--interval", default=1.0, help="Seconds that each shown or written sample covers.")
@click.option("--gpu", metavar="0,1", help="nvidia-smi's numbers, or UUIDs.  [default: CUDA_VISIBLE_DEVICES, or all]")
@hardware_option
@format_option
def watch(
    command: list[str],
    outputs: Sequence[Path],
    seconds: float | None,
    interval: float,
    gpu: str | None,
    hardware: str | None,
    form: str | None,
) -> None:
    """Show what the GPUs' pipes, memory and power do, from outside, and sum it up.

    Exits as COMMAND does. Without one, watches until Ctrl-C.
    """
    from torchflops import nvml
    from torchflops.analysis.devices.choice import choose_hardware
    from torchflops.columns import Table
    from torchflops.command import check_runnable, exit_as, run_command, wait_for_signal
    from torchflops.watching.choice import choose_devices
    from torchflops.watching.gauge import Gauge
    from torchflops.watching.layout import live_blocks, summary_blocks
    from torchflops.watching.log import Log
    from torchflops.watching.sampler import TICK_S, Listener, Sampler
    from torchflops.watching.summary import merged_notes, summarise, summary_rows

    if not TICK_S <= interval < math.inf:
        raise TorchflopsError(f"--interval must be at least {TICK_S} seconds, since the GPU's counters change slowly")
    if seconds is not None and (command or not 0 < seconds < 1e9):
        raise TorchflopsError("--seconds takes a positive time, and no command: that is watched until it ends")
    if command:
        check_runnable(command)
    paths = [checked_output(each, overwrite=True) for each in outputs]
    logs = [each for each in paths if each.suffix.lower() == ".csv"]
    reports: list[Path | None] = [each for each in paths if each not in logs]
    reports = reports or [None]
    forms = [terminal.chosen_format(form, each, ("table", "csv", "json")) for each in reports]
    peaks = choose_hardware(hardware) if hardware else None

    with nvml.opened():
        devices, notes = choose_devices(gpu)
        gauges = [Gauge(device, peaks, bool(command)) for device in devices]
        listeners: list[Listener] = [Log(each).append for each in logs]
        with ExitStack() as stack:
            if not command and sys.stderr.isatty():  # a command has the terminal to itself
                draw = stack.enter_context(_redrawn())
                listeners.append(lambda rows: draw(live_blocks(rows, merged_notes(gauges, map(Gauge.notes, gauges)))))
            elif not (command or seconds):
                say("watching until Ctrl-C")
            stack.enter_context(sampler := Sampler(gauges, interval, listeners))
            status = run_command(command) if command else None
            if not command:
                wait_for_signal(seconds)
    summary = summarise(gauges, notes + sampler.notes, command, status)

    def show(form: str, output: Path | None) -> None:
        terminal.show(
            form,
            lambda: summary_blocks(summary, [each.hardware for each in gauges]),
            lambda: Table.from_records(summary_rows(summary)),
            lambda: summary,
            output,
        )
        if output or form == "csv":
            terminal.warn(summary["notes"])

    with _beside(status):
        for each in zip(forms, reports, strict=True):
            show(*each)
    exit_as(status or 0)


@contextmanager
def _beside(status: int | None) -> Iterator[None]:
    """After a command, stdout and the exit status are its own, whatever becomes of our output."""
    if status is None:
        yield
        return
    try:
        with suppress(OSError), redirect_stdout(sys.stderr):
            yield
    except TorchflopsError as error:
        say(f"error: {error}")


@contextmanager
def _redrawn() -> Iterator[Callable[[Any], None]]:
    """Shows blocks on stderr, each time in place of the last."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from torchflops.analysis.render.text import as_text

    console = Console(stderr=True)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda blocks: live.update(Text(as_text(blocks, console.width), no_wrap=True), refresh=True)
