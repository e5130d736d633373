"""The `torchflops` command. Each command imports what it needs, so that --help and `record` start light."""

import gc
import re
import sys

import click

from torchflops.cli import bench, capture, derived, meter, reports, terminal, tools, watch
from torchflops.errors import TorchflopsError, say
from torchflops.names import VERSION

_COMMANDS = [
    bench.bench,
    capture.record,
    meter.meter,
    reports.analyze,
    reports.convert,
    derived.compare,
    derived.project,
    capture.count,
    watch.watch,
    tools.calc,
    tools.devices,
]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(130)  # click's 1 would look like a failed gate


app = _Commands(
    commands=_COMMANDS,
    help="The FLOP/s that PyTorch work really achieves, by precision and unit, against the hardware's peak.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True},
)

click.version_option(VERSION, message="torchflops %(version)s")(app)


def main() -> None:
    gc.set_threshold(100_000)  # importing spends a fifth of its time collecting
    # DeepSpeed and torch.distributed.launch put this option first. It is meant for the recorded program.
    injected = [each for each in sys.argv[1:2] if re.fullmatch(r"--local[-_]rank=\d+", each)]
    try:
        app(sys.argv[1 + len(injected) :], prog_name="torchflops", obj=injected)
    except TorchflopsError as error:
        say(f"error: {error}")
        sys.exit(2)
    except OSError as error:  # as when the help meets a full disk
        terminal.discard_stdout()
        say(f"error: {error}")
        sys.exit(2)
    finally:
        gc.freeze()  # or exiting collects everything first
