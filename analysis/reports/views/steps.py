"""Each step, with its MFU."""

from collections.abc import Mapping

from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.sheet import Sheet, Split, View

_STEP_TIME = Field("step_us", f.TIME, "step time", "Until the step's host span and the GPU work that it launched end")
_UNPROFILED = Field(
    "unprofiled_step_us", f.TIME, "unprofiled", "Its time without the profiler, from the steps timed around the window"
)
_IDLE = Field("idle_us", f.TIME, "idle", "Time in which the device did nothing")
MFU = Field("mfu_pct", f.PERCENT, "MFU", "Model FLOPs over the step's time, against the reference peak")
_HFU = Field("hfu_pct", f.PERCENT, "HFU", "All FLOPs over the step's time, against the reference peak")
STAGE = Field("stage", f.TEXT, "stage", "Train, eval, prefill, decode or mixed")
MODEL_FLOPS = Field("model_flops", f.WORK, "model FLOP", "The forward and backward passes, done once")
TOKEN_RATE = Field(
    "tokens_per_second", f.Quantity(float, "1/s", "{:,.0f}".format), "tokens/s", "Tokens over the step's time"
)
_BANDWIDTH = Field(
    "bandwidth_pct", f.PERCENT, "bandwidth", "Known bytes over the step's time, against the memory's peak"
)
_FIRST = [f.STEP, f.LAUNCHES, f.FLOPS, f.DURATION, _STEP_TIME, MFU, _HFU]
_OTHERS = [
    *(f.FLOPS_BASIS, f.RECOMPUTED_FLOPS, f.FORWARD_TIME, f.BACKWARD_TIME, f.OPTIMIZER_TIME, f.UNCOUNTED, f.BUSY),
    *(_IDLE, _UNPROFILED, f.TFLOPS),
    Field("overhead_pct", f.PERCENT, "overhead", "What profiling added to the step's time"),
    Field("devices", f.TALLY, "devices", "GPUs that worked on the step"),
    Field("mfu_peak_tflops", f.RATE, "reference peak", "What MFU and HFU are taken against, over all devices"),
    Field("mfu_withheld", f.TEXT, "MFU withheld", "Why the step has no MFU"),
    *(STAGE, MODEL_FLOPS),
    Field("model_tflops", f.RATE, "model TFLOP/s", "Model FLOPs over the step's time"),
    Field(
        "mfu_bound", f.TEXT, "MFU bound", "`at least` on profiled time, `at most` on bounded FLOPs, `roughly` on both"
    ),
    Field("tokens", f.INTEGER, "tokens", "As a serving engine's label gives them"),
    TOKEN_RATE,
    _BANDWIDTH,
]


def _build(subject: Subject) -> Sheet:
    """What no step owns gets a last row, so that the view adds up like the others."""
    ledger, steps = subject.ledger, subject.steps
    rows: list[Mapping[str, object]] = [*steps]
    if launches := int(ledger.launches.sum()) - sum(step["launches"] for step in steps):
        flops = ledger.flops.sum() - sum(step["flops"] or 0 for step in steps)
        duration_us = (int(ledger.duration_ns.sum()) - sum(round(step["duration_us"] * 1000) for step in steps)) / 1000
        unknown = ledger.unknown_ns.sum() > sum(round(step["uncounted_us"] * 1000) for step in steps)
        rows.append(
            {"launches": launches, "flops": None if unknown and not flops else flops, "duration_us": duration_us}
        )
    first = dict.fromkeys(field.name for field in _FIRST)
    return Sheet.of_rows([{**first, **row} for row in rows], _FIRST + _OTHERS, _FIRST)


STEP_VIEW = View(
    "step",
    "Step, with its MFU and the mean GPU's phases",
    _build,
    [
        f.STEP,
        STAGE,
        f.FLOPS,
        _STEP_TIME,
        _UNPROFILED,
        f.FORWARD_TIME,
        f.BACKWARD_TIME,
        f.OPTIMIZER_TIME,
        _IDLE,
        MFU,
        _HFU,
        TOKEN_RATE,
    ],
    "Steps",
    split=Split([f.STEP]),
)
