"""`calc` and `devices`."""

import click

from torchflops.cli import terminal
from torchflops.cli.terminal import format_option, hardware_option
from torchflops.names import check_precision


@click.command
@click.argument("m", type=int)
@click.argument("n", type=int)
@click.argument("k", type=int)
@click.option("--seconds", type=float, required=True, help="The time of one product.")
@click.option("--alpha", default=1.0, help="Scales the product.")
@click.option("--beta", default=0.0, help="Scales the matrix that is added to it.")
@click.option("--batch", default=1, help="Products in a batch.")
@hardware_option
@click.option("--precision", help="Whose peak to compare with.  [default: the highest]")
@format_option
def calc(
    m: int,
    n: int,
    k: int,
    seconds: float,
    alpha: float,
    beta: float,
    batch: int,
    hardware: str | None,
    precision: str | None,
    form: str | None,
) -> None:
    """FLOPs, FLOP/s and plausibility of an MxK times KxN product from its time."""
    from torchflops.analysis.devices.choice import choose_hardware
    from torchflops.analysis.formulas.work import Gemm
    from torchflops.analysis.render.calc_layout import calc_blocks
    from torchflops.analysis.reports.calc import calculate
    from torchflops.columns import Table

    peaks = choose_hardware(hardware) if hardware else None
    result = calculate(Gemm(batch, m, n, k), seconds, alpha, beta, peaks, precision and check_precision(precision))
    terminal.show(form, lambda: calc_blocks(result), lambda: Table.from_records([result]), lambda: result)
    terminal.warn(filter(None, [result.get("warning")]))


@click.command
@format_option
def devices(form: str | None) -> None:
    """List the dense peaks that torchflops knows, and what is in this machine."""
    from torchflops.analysis.render.device_list import device_blocks, device_rows
    from torchflops.columns import Table
    from torchflops.host import cpu_name, installed_gpus

    gpus = installed_gpus()
    terminal.show(form, lambda: device_blocks(gpus, cpu_name()), lambda: Table.from_records(device_rows(gpus)), None)
