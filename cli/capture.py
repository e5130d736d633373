"""`record` and `count`."""

import os
import socket
from typing import TYPE_CHECKING, Annotated, Literal, NoReturn

import typer

from torchflops.capture.window import DEFAULT_MAX_OPS, Window
from torchflops.cli import terminal
from torchflops.cli.reports import show_report
from torchflops.cli.terminal import ForceOption, FormatOption, TraceOutput
from torchflops.errors import TorchflopsError, say
from torchflops.files import checked_output

if TYPE_CHECKING:
    from torchflops.launcher import Place
    from torchflops.trace import Trace

DEFAULT_LAUNCHES = 200
Device = Literal["cuda", "cpu"]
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
    native: Annotated[
        bool, typer.Option("--native", help="Record the cuBLAS or MKL calls of a program without PyTorch.")
    ] = False,
    device: Annotated[
        Device | None,
        typer.Option(help="With --native: cpu leaves Nsight Systems out.  [default: cuda, if there is a GPU]"),
    ] = None,
    force: ForceOption = False,
    quiet: QuietOption = False,
) -> None:
    """Run a Python script, a module or a launcher, unchanged, and save a trace of each process that computes."""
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


def _refuse_given(context: typer.Context, when: str, *names: str) -> None:
    for option in context.command.params:
        if option.name in names and context.params[option.name] != option.default:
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


def count(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARGS]...", help="Any program.")],
    output: TraceOutput = None,
    device: Annotated[Device, typer.Option(help="Whose arithmetic to count.")] = "cuda",
    routine: Annotated[
        str | None, typer.Option(metavar="NAME", help="On a CPU: count only while this function runs, on all threads.")
    ] = None,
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
    raise typer.Exit(status)
