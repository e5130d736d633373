"""The `torchflops` command. Each command imports what it needs, so that --help and `record` start light."""

import gc
import os
import re
import sys

import typer

from torchflops.cli import bench, capture, derived, meter, reports, tools, watch
from torchflops.errors import TorchflopsError, say

app = typer.Typer(
    help="The FLOP/s that PyTorch work really achieves, by precision and unit, against the hardware's peak.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_PROGRAM_FOLLOWS = {"allow_interspersed_args": False}
app.command()(bench.bench)
app.command(context_settings=_PROGRAM_FOLLOWS)(capture.record)
app.command(context_settings=_PROGRAM_FOLLOWS)(meter.meter)
app.command(cls=reports.AnalyzeCommand)(reports.analyze)
app.command()(reports.convert)
app.command()(derived.compare)
app.command()(derived.project)
app.command(context_settings=_PROGRAM_FOLLOWS)(capture.count)
app.command(context_settings=_PROGRAM_FOLLOWS)(watch.watch)
app.command()(tools.calc)
app.command()(tools.devices)


def main() -> None:
    gc.set_threshold(100_000)  # importing spends a fifth of its time collecting
    # DeepSpeed and torch.distributed.launch put this option first. It is meant for the recorded program.
    injected = [each for each in sys.argv[1:2] if re.fullmatch(r"--local[-_]rank=\d+", each)]
    try:
        app(sys.argv[1 + len(injected) :], prog_name="torchflops", obj=injected)
    except TorchflopsError as error:
        say(f"error: {error}")
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        gc.freeze()  # or exiting collects everything first
