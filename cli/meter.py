"""`meter`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from torchflops.cli.capture import ModuleOption, ProgramArgument, QuietOption, StepsFromOption
from torchflops.cli.terminal import HardwareOption
from torchflops.errors import TorchflopsError


def meter(
    context: typer.Context,
    program: ProgramArgument,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="PATH", help="The CSV to append to, or a folder for each rank's.")
    ] = "steps.csv",
    module: ModuleOption = False,
    steps_from: StepsFromOption = None,
    hardware: HardwareOption = None,
    mfu_peak: Annotated[
        str | None, typer.Option(metavar="PRECISION|TFLOPS", help="MFU's peak.  [default: dense 16-bit tensor]")
    ] = None,
    quiet: QuietOption = False,
) -> None:
    """Run a Python script, a module or a launcher, unchanged, and log every step's TFLOP/s and MFU."""
    from torchflops.analysis.devices.choice import choose_hardware
    from torchflops.analysis.metrics.mfu import ReferencePeak
    from torchflops.capture.processes.command import command_for, execute
    from torchflops.metering.csv_file import checked_name
    from torchflops.metering.startup import Plan

    if steps_from not in (None, "optimizer", "module"):
        raise TorchflopsError(f"steps come from optimizer or module, not {steps_from!r}")
    ReferencePeak.of(mfu_peak)
    if hardware is not None:
        choose_hardware(hardware)
        hardware = str(Path(hardware).absolute()) if os.path.isfile(hardware) else hardware
    command = command_for(program, module, context.obj)
    execute(command, Plan(checked_name(output), hardware, mfu_peak, steps_from, quiet).environment())
