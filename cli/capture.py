"""`record` and `count`."""

import os
import socket
import sys
from typing import TYPE_CHECKING, Literal, NoReturn, get_args

import click
from click.core import ParameterSource

from torchflops.capture.window import DEFAULT_MAX_OPS, Window
from torchflops.cli import terminal
from torchflops.cli.reports import show_report
from torchflops.cli.terminal import PROGRAM_FOLLOWS, as_list, force_option, format_option, trace_output
from torchflops.errors import TorchflopsError, say
from torchflops.files import checked_output

if TYPE_CHECKING:
    from torchflops.launcher import Place
    from torchflops.trace import Trace

DEFAULT_LAUNCHES = 200
Device = Literal["cuda", "cpu"]
program_argument = click.argument("program", nargs=-1, required=True, callback=as_list, metavar="PROGRAM [ARGS]...")
module_option = click.option("-m", "module", is_flag=True, help="Run a module, as python -m does.")
steps_from_option = click.option(
    "--steps-from",
    metavar="optimizer|module",
    help="What marks a step.  [default: the optimizer, if the model has one]",
)
quiet_option = click.option("--quiet", is_flag=True, help="Say nothing but warnings.")


@click.command(context_settings=PROGRAM_FOLLOWS)
@program_argument
@trace_output
@module_option
@click.option(
    "--skip",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Steps to leave out first; they give the step time without the profiler.",
)
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Steps to record.")
@click.option("--delay", type=click.FloatRange(0), default=0, metavar="SECONDS", help="Seconds to wait first.")
@click.option("--seconds", type=float, help="Seconds to record.")
@click.option(
    "--max-ops",
    type=click.IntRange(0),
    default=DEFAULT_MAX_OPS,
    metavar="N",
    help="Save and stop after about this many operator calls; 0 never does.",
)
@steps_from_option
@click.option("--native", is_flag=True, help="Record the cuBLAS or MKL calls of a program without PyTorch.")
@click.option(
    "--device",
    type=click.Choice(get_args(Device)),
    help="With --native: cpu leaves Nsight Systems out.  [default: cuda, if there is a GPU]",
)
@force_option
@quiet_option
@click.pass_context
def record(
    context: click.Context,
    program: list[str],
    output: str | None,
    module: bool,
    skip: int,
    steps: int | None,
    delay: float,
    seconds: float | None,
    max_ops: int,
    steps_from: str | None,
    native: bool,
    device: Device | None,
    force: bool,
    quiet: bool,
) -> None:
    """Run a Python script, a module or a launcher, unchanged, and save a trace of each process that computes.

    Everything after PROGRAM is its own.
    """
    if native:
        _refuse_given(context, "with --native", "module", "skip", "steps", "delay", "seconds", "max_ops", "steps_from")
        _record_natively(program, output, device, force, quiet)
    _refuse_given(context, "without --native", "device")

    from torchflops.capture.processes.command import become, command_for
    from torchflops.capture.processes.plan import Plan
    from torchflops.launcher import this_place

    window, place = Window(None, skip, steps, delay, seconds, max_ops, steps_from), this_place()
    command, in_job = command_for(program, module, context.obj), place.world_size > 1
    output = _free_output(output, place, force)
    become(command, Plan(output, window, force, quiet, os.getpid(), in_job, place.run_id))


def _free_output(asked: str | None, place: "Place", force: bool) -> str:
    """Checked before the program starts. Outside a job, that covers the names that its children would take."""
    from torchflops.launcher import chosen_output, rank_path, traces_beside

    output = chosen_output(asked, place, "torchflops")
    for path in [rank_path(output, place), *(traces_beside(output) if place.world_size == 1 else ())]:
        checked_output(path, overwrite=force)
    return output


def _refuse_given(context: click.Context, when: str, *names: str) -> None:
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) == ParameterSource.COMMANDLINE:
            raise TorchflopsError(f"{option.opts[0]} has no meaning {when}")


def _record_natively(
    command: list[str], output: str | None, device: Device | None, force: bool, quiet: bool
) -> NoReturn:
    from torchflops.command import check_runnable, exit_as
    from torchflops.host import installed_gpus
    from torchflops.launcher import path_with_label, rank_path, this_place
    from torchflops.native.run import record_natively
    from torchflops.nsight import find_tool
    from torchflops.trace.parquet import write_parquet

    check_runnable(command)
    place = this_place()
    output = _free_output(output, place, force)
    on_gpu = device == "cuda" or (not device and installed_gpus())
    traces, status = record_natively(command, find_tool("nsys", "--native on a GPU") if on_gpu else None)
    if not traces:
        say(
            f"warning: no trace was written: the program {'ran nothing on a GPU and ' * bool(on_gpu)}made no call that "
            "MKL logged. Other libraries, such as OpenBLAS, keep no log; use `torchflops count --device cpu`."
        )
    for number, trace in enumerate(traces):
        label = f"rank{place.rank}." * (place.world_size > 1) + f"process{number}"
        path = path_with_label(output, label) if traces[1:] else rank_path(output, place)
        if traces[1:] and place.world_size == 1:
            trace.metadata.command_id = place.run_id
        elif not number:
            _place(trace, place)
        trace.metadata.notes += [f"The program ended with status {status}."] * bool(status)
        write_parquet(trace, path, overwrite=force)
        if not quiet:
            say(f"saved {path}; next: torchflops analyze {path.parent if traces[1:] or place.world_size > 1 else path}")
    exit_as(status)


def _place(trace: "Trace", place: "Place") -> None:
    metadata = trace.metadata
    metadata.run_id, metadata.rank, metadata.world_size = place.run_id, place.rank, place.world_size
    metadata.host, metadata.command_id = socket.gethostname(), None


@click.command(context_settings=PROGRAM_FOLLOWS)
@click.argument("command", nargs=-1, required=True, callback=as_list, metavar="-- COMMAND [ARGS]...")
@trace_output
@click.option("--device", type=click.Choice(get_args(Device)), default="cuda", help="Whose arithmetic to count.")
@click.option("--routine", metavar="NAME", help="On a CPU: count only while this function runs, on all threads.")
@click.option("--kernel", metavar="REGEX", help="Count only kernels whose name holds this.")
@click.option(
    "--launches",
    type=click.IntRange(0),
    default=DEFAULT_LAUNCHES,
    metavar="N",
    help="Count at most this many, at about 0.25 s each; 0 counts all.",
)
@click.option("--skip", type=click.IntRange(0), default=0, metavar="N", help="Launches to leave out first.")
@click.option(
    "--model",
    is_flag=True,
    help="For `python SCRIPT`: also record it in a second run, to show modelled beside counted FLOPs.",
)
@force_option
@format_option
@click.pass_context
def count(
    context: click.Context,
    command: list[str],
    output: str | None,
    device: Device,
    routine: str | None,
    kernel: str | None,
    launches: int,
    skip: int,
    model: bool,
    force: bool,
    form: str | None,
) -> None:
    """Count any program's FLOPs, on a GPU or a CPU. Exits as the program does."""
    from torchflops.api import report_on
    from torchflops.command import check_runnable
    from torchflops.counting import modelled, ncu
    from torchflops.counting.cpu.run import count_on_cpu
    from torchflops.launcher import this_place, trace_path
    from torchflops.nsight import find_tool
    from torchflops.trace.parquet import write_parquet

    on_cpu = device == "cpu"
    _refuse_given(
        context, f"with --device {device}", *(("kernel", "launches", "skip", "model") if on_cpu else ("routine",))
    )
    place, only = this_place(), ncu.Filter(kernel, skip, launches)
    path = trace_path(output, place, stem="count", overwrite=force)
    check_runnable(command)
    if model and (not modelled.is_python(command) or place.world_size > 1):
        raise TorchflopsError(
            "--model needs a command of the form `python SCRIPT` or `python -m MODULE`, in one process"
        )
    if on_cpu:
        trace, status = count_on_cpu(command, routine, place.world_size > 1)
    else:
        tool = find_tool("ncu", "`count` without --device cpu")
        trace, status = ncu.count(tool, ncu.available_metrics(tool), command, only)
    _place(trace, place)
    write_parquet(trace, path, overwrite=force)
    if model and not status:
        write_parquet(
            trace := modelled.with_counters(modelled.recording_of(command), trace, only), path, overwrite=True
        )
    terminal.warn(trace.metadata.notes)
    say(
        f"saved {path}"
        + (
            "; --model would show modelled FLOPs beside these"
            if modelled.is_python(command) and not (model or on_cpu)
            else ""
        )
    )
    if place.world_size == 1:
        show_report(report_on(trace, str(path)), form, None if on_cpu else "counters")
    sys.exit(status)
