"""Runs as a Python process starts under `torchflops meter`. Nothing here imports torch before the program does."""

import atexit
import json
import os
import sys
import time
from dataclasses import asdict, dataclass, field
from importlib import import_module

from torchflops.capture.imports import when_imported
from torchflops.capture.processes.plan import path_with_boot
from torchflops.capture.processes.startup import keep_stderr, stderr
from torchflops.errors import say

_PLAN, _AGENT = "TORCHFLOPS_METER", "torchflops.metering.agent"


@dataclass(frozen=True)
class Plan:
    output: str
    hardware: str | None
    mfu_peak: str | None
    steps_from: str | None
    quiet: bool
    root: int = field(default_factory=os.getpid)
    began_s: float = field(default_factory=time.time)

    def environment(self) -> dict[str, str]:
        return {**os.environ, _PLAN: json.dumps(asdict(self)), "PYTHONPATH": path_with_boot()}


def follow_the_plan() -> None:
    plan = Plan(**json.loads(os.environ[_PLAN]))

    def begin(_: object) -> None:
        try:
            if f"torch{os.sep}_inductor{os.sep}" not in "".join(sys.argv[:1]):  # or else it is a compile worker
                import_module(_AGENT).follow(plan)
        except Exception as error:
            say(f"warning: process {os.getpid()} is not metered ({type(error).__name__}: {error})", stderr())

    keep_stderr()
    atexit.register(_at_exit, plan)  # the first to be registered, and so the last to run
    when_imported("torch", begin)


def _at_exit(plan: Plan) -> None:
    if (agent := sys.modules.get(_AGENT)) and agent.end():
        return
    if os.getpid() == plan.root and not getattr(sys, "last_value", None):
        files = import_module("torchflops.launcher").traces_beside(plan.output, ".csv")
        if not any(each.stat().st_mtime >= plan.began_s - 1 for each in files):
            say("warning: no step was found: the program called no model and no optimizer of torch's", stderr())
