"""`record` and `count`."""

import os
import shutil
import socket
from typing import Annotated

import typer

from torchflops.capture.window import DEFAULT_MAX_OPS, Window
from torchflops.cli import terminal
from torchflops.cli.reports import show_report
from torchflops.cli.terminal import ForceOption, FormatOption, TraceOutput
from torchflops.errors import TorchflopsError, say
from torchflops.files import checked_output

DEFAULT_LAUNCHES = 200
ProgramArgument = Annotated[
    list[str],
    typer.Argument(metavar="PROGRAM [ARGS]...", help="A script or a command. Everything after it is its own."),
]
ModuleOption = Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")]
StepsFromOption = Annotated[
    str | None,
    typer.Option(metavar="optimizer|module", help="What marks a step.  [default: the optimizer, if the model has one]"),
]
QuietOption = Annotated[bool, typer.Option("--quiet", help="Say nothing but warnings.")]


def record(
    context: typer.Context,
    program: ProgramArgument,
    output: TraceOutput = None,
    module: ModuleOption = False,
    skip: Annotated[
        int, typer.Option(min=0, help="Steps to leave out first; they give the step time without the profiler.")
    ] = 0,
    steps: Annotated[int | None, typer.Option(min=1, help="Steps to record.")] = None,
    delay: Annotated[float, typer.Option(min=0, help="Seconds to wait first.")] = 0,
    seconds: Annotated[float | None, typer.Option(help="Seconds to record.")] = None,
    max_ops: Annotated[
        int, typer.Option(min=0, help="Save and stop after about this many operator calls; 0 never does.")
    ] = DEFAULT_MAX_OPS,
    steps_from: StepsFromOption = None,
    force: ForceOption = False,
    quiet: QuietOption = False,
) -> None:
    """Run a Python script, a module or a launcher, unchanged, and save a trace of each process that computes."""
    from torchflops.capture.processes.command import become, command_for
    from torchflops.capture.processes.plan import Plan
    from torchflops.launcher import chosen_output, rank_path, this_place, traces_beside

    window, place = Window(None, skip, steps, delay, seconds, max_ops, steps_from), this_place()
    command, in_job = command_for(program, module, context.obj), place.world_size > 1
    output = chosen_output(output, place, "torchflops")
    checked_output(rank_path(output, place), overwrite=force)
    for earlier in () if in_job else traces_beside(output):
        checked_output(earlier, overwrite=force)
    become(command, Plan(output, window, force, quiet, os.getpid(), in_job, place.run_id))


def count(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARGS]...", help="Any CUDA program.")],
    output: TraceOutput = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Count only kernels whose name holds this.")
    ] = None,
    launches: Annotated[
        int, typer.Option(min=0, help="Count at most this many, at about 0.25 s each; 0 counts all.")
    ] = DEFAULT_LAUNCHES,
    skip: Annotated[int, typer.Option(min=0, help="Launches to leave out first.")] = 0,
    model: Annotated[
        bool,
        typer.Option(
            "--model",
            help="For `python SCRIPT`: also record it in a second run, to show modelled beside counted FLOPs.",
        ),
    ] = False,
    force: ForceOption = False,
    form: FormatOption = None,
) -> None:
    """Count a CUDA program's FLOPs with the GPU's hardware counters. Exits as the program does."""
    from torchflops.api import report_on
    from torchflops.counting import modelled, ncu
    from torchflops.launcher import this_place, trace_path
    from torchflops.trace.parquet import write_parquet

    place, only = this_place(), ncu.Filter(kernel, skip, launches)
    path = trace_path(output, place, stem="count", overwrite=force)
    tool = ncu.find_ncu()
    if not shutil.which(command[0]):
        raise TorchflopsError(f"cannot run {command[0]}: it is not an executable file or a command on PATH")
    if model and (not modelled.is_python(command) or place.world_size > 1):
        raise TorchflopsError(
            "--model needs a command of the form `python SCRIPT` or `python -m MODULE`, in one process"
        )
    trace, status = ncu.count(tool, ncu.available_metrics(tool), command, only)
    metadata = trace.metadata
    metadata.run_id, metadata.rank, metadata.world_size, metadata.host = (
        place.run_id,
        place.rank,
        place.world_size,
        socket.gethostname(),
    )
    write_parquet(trace, path, overwrite=force)
    if model and not status:
        write_parquet(
            trace := modelled.with_counters(modelled.recording_of(command), trace, only), path, overwrite=True
        )
    terminal.warn(trace.metadata.notes)
    say(
        f"saved {path}"
        + ("; --model would show modelled FLOPs beside these" if modelled.is_python(command) and not model else "")
    )
    if place.world_size == 1:
        show_report(report_on(trace, str(path)), form, "counters")
    raise typer.Exit(status)
