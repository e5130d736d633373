"""`meter`."""

import os
from pathlib import Path

import click

from torchflops.cli.capture import module_option, program_argument, quiet_option, steps_from_option
from torchflops.cli.terminal import PROGRAM_FOLLOWS, hardware_option
from torchflops.errors import TorchflopsError


@click.command(context_settings=PROGRAM_FOLLOWS)
@program_argument
@click.option(
    "--output", "-o", default="steps.csv", metavar="PATH", help="The CSV to append to, or a folder for each rank's."
)
@module_option
@steps_from_option
@hardware_option
@click.option("--mfu-peak", metavar="PRECISION|TFLOPS", help="MFU's peak.  [default: dense 16-bit tensor]")
@quiet_option
@click.pass_context
def meter(
    context: click.Context,
    program: list[str],
    output: str,
    module: bool,
    steps_from: str | None,
    hardware: str | None,
    mfu_peak: str | None,
    quiet: bool,
) -> None:
    """Run a Python script, a module or a launcher, unchanged, and log every step's TFLOP/s and MFU.

    Everything after PROGRAM is its own.
    """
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
