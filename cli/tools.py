"""`calc` and `devices`."""

from typing import Annotated

import typer

from torchflops.cli import terminal
from torchflops.cli.terminal import FormatOption, HardwareOption
from torchflops.names import check_precision


def calc(
    m: int,
    n: int,
    k: int,
    seconds: Annotated[float, typer.Option(help="The time of one product.")],
    alpha: float = 1.0,
    beta: float = 0.0,
    batch: int = 1,
    hardware: HardwareOption = None,
    precision: Annotated[str | None, typer.Option(help="Whose peak to compare with.  [default: the highest]")] = None,
    form: FormatOption = None,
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


def devices(form: FormatOption = None) -> None:
    """List the dense peaks that torchflops knows, and what is in this machine."""
    from torchflops.analysis.render.device_list import device_blocks, device_rows
    from torchflops.columns import Table
    from torchflops.host import cpu_name, installed_gpus

    gpus = installed_gpus()
    terminal.show(form, lambda: device_blocks(gpus, cpu_name()), lambda: Table.from_records(device_rows(gpus)), None)
