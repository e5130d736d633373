"""`bench`."""

from pathlib import Path
from typing import Annotated

import typer

from torchflops.cli import terminal
from torchflops.cli.reports import show_report
from torchflops.cli.terminal import ForceOption, FormatOption, HardwareOption, TraceOutput
from torchflops.errors import WrongResultError, say


def bench(
    output: TraceOutput = None,
    sizes: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Square sizes: 1024,4096 or 256:8192 (doubling) or 1000:2000:100."),
    ] = None,
    shapes: Annotated[str | None, typer.Option(metavar="LIST", help="MxNxK,MxNxK")] = None,
    shapes_from: Annotated[
        str | None, typer.Option(metavar="TRACE", help="Replay this trace's five heaviest GEMMs.")
    ] = None,
    precisions: Annotated[
        str | None, typer.Option(metavar="LIST", help="[default: fp64,fp32,tf32,fp16,bf16,fp8,int8]")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="LIST", help="cpu, cuda, cuda:N, or both.  [default: a GPU if there is one]")
    ] = None,
    batch: Annotated[str | None, typer.Option(metavar="LIST", help="Batch sizes.")] = None,
    layouts: Annotated[str | None, typer.Option(metavar="LIST", help="Transposes of A and B: nn, nt, tn, tt.")] = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    threads: Annotated[str | None, typer.Option(metavar="LIST", help="Numbers of CPU threads.")] = None,
    cache: Annotated[str, typer.Option(metavar="LIST", help="warm, cold")] = "warm",
    mode: Annotated[str, typer.Option(metavar="LIST", help="burst, sustained")] = "burst",
    transfers: Annotated[
        bool, typer.Option("--transfers", help="Also time each product with its copies, pageable and pinned.")
    ] = False,
    fast_accumulation: Annotated[bool, typer.Option("--fast-accumulation", help="For fp8.")] = False,
    budget: Annotated[float, typer.Option(help="Seconds of measuring for each case.")] = 0.25,
    ceilings: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Search for the device's best rates, and save them as a device file."),
    ] = None,
    hardware: HardwareOption = None,
    force: ForceOption = False,
    form: FormatOption = None,
) -> None:
    """Measure GEMMs in each precision, check their results, and save the trace."""
    from torchflops.benchmark import run
    from torchflops.launcher import this_place

    failure = None
    with terminal.progress_bar("measuring") as progress:
        try:
            report = run.bench(
                output,
                sizes=sizes,
                shapes=shapes,
                shapes_from=shapes_from,
                precisions=precisions,
                device=device,
                batch=batch,
                layouts=layouts,
                alpha=alpha,
                beta=beta,
                threads=threads,
                cache=cache,
                mode=mode,
                transfers=transfers,
                fast_accumulation=fast_accumulation,
                budget=budget,
                ceilings=ceilings,
                hardware=hardware,
                overwrite=force,
                progress=progress,
            )
        except WrongResultError as error:
            failure, report = error, error.report
    if this_place().rank == 0:
        terminal.warn(report.notes)
        show_report(report, form, "bench" if form in ("csv", "json") else None)
    say(f"saved {report.inputs[0]}" + (f" and {ceilings}" if ceilings and not failure else ""))
    if failure:
        say(f"failed: {failure}")
        raise typer.Exit(1)
