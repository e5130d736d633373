"""`bench`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from torchflops.cli import terminal
from torchflops.cli.reports import show_report
from torchflops.cli.terminal import force_option, format_option, hardware_option, trace_output
from torchflops.errors import WrongResultError, say

_list_option = partial(
    click.option, metavar="LIST", multiple=True, callback=lambda _, __, lists: ",".join(lists) if lists else None
)


@click.command
@trace_output
@_list_option("--sizes", help="Square sizes: 1024,4096 or 256:8192 (doubling) or 1000:2000:100.")
@_list_option("--shapes", help="MxNxK,MxNxK")
@click.option("--shapes-from", metavar="TRACE", help="Replay this trace's five heaviest GEMMs.")
@_list_option("--precisions", help="[default: fp64,fp32,tf32,fp16,bf16,fp8,int8]")
@_list_option("--device", help="cpu, cuda, cuda:N, or both.  [default: a GPU if there is one]")
@_list_option("--batch", help="Batch sizes.")
@_list_option("--layouts", help="Transposes of A and B: nn, nt, tn, tt.")
@click.option("--alpha", default=1.0, help="Scales the product.")
@click.option("--beta", default=0.0, help="Scales the matrix that is added to it.")
@_list_option("--threads", help="Numbers of CPU threads.")
@_list_option("--cache", default=["warm"], help="warm, cold")
@_list_option("--mode", default=["burst"], help="burst, sustained")
@click.option("--transfers", is_flag=True, help="Also time each product with its copies, pageable and pinned.")
@click.option("--fast-accumulation", is_flag=True, help="For fp8.")
@click.option("--budget", default=0.25, help="Seconds of measuring for each case.")
@click.option(
    "--ceilings", type=Path, metavar="FILE", help="Search for the device's best rates, and save them as a device file."
)
@hardware_option
@force_option
@format_option
def bench(output: str | None, ceilings: Path | None, force: bool, form: str | None, **options: Any) -> None:
    """Measure GEMMs in each precision, check their results, and save the trace."""
    from torchflops.benchmark import run
    from torchflops.launcher import this_place

    failure = None
    with terminal.progress_bar("measuring") as progress:
        try:
            report = run.bench(output, ceilings=ceilings, overwrite=force, progress=progress, **options)
        except WrongResultError as error:
            failure, report = error, error.report
    if this_place().rank == 0:
        terminal.warn(report.notes)
        show_report(report, form, "bench" if form in ("csv", "json") else None)
    say(f"saved {report.inputs[0]}" + (f" and {ceilings}" if ceilings and not failure else ""))
    if failure:
        say(f"failed: {failure}")
        sys.exit(1)
