"""What `torchflops compare` prints."""

from torchflops.analysis.render.blocks import Block, Line, grid
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.compare import Comparison
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.formatting import scaled, time

_SHOWN = 20
_PER = {
    "call": "for one call of each case that both ran (medians)",
    "step": "a step (median)",
    "run": "over each whole run, since both need steps to compare those",
}
_COLUMNS = [
    f.OP,
    f.SHAPE,
    Field("before_us", f.TIME, "before", "Time in the first run"),
    Field("after_us", f.TIME, "after", "Time in the second run"),
    Field("change_us", f.TIME, "change", "The second less the first"),
    Field("speedup", f.RATIO, "speed-up", "One call's time in the first run over that in the second"),
    Field("before_precision", f.TEXT, "was", "The precision in the first run"),
    Field("after_precision", f.TEXT, "is", "The precision in the second run"),
    Field("moved", f.TEXT, "moved", "From which unit to which, if it changed"),
]


def comparison_blocks(comparison: Comparison) -> list[Block]:
    devices = [", ".join(each) for each in (comparison["before_devices"], comparison["after_devices"])]
    change = "" if comparison["slowdown_pct"] is None else f" ({comparison['slowdown_pct']:+.1f}%)"
    per = _PER[comparison["per"]]
    rows = comparison["operators"]
    blocks: list[Block] = [
        Line(" -> ".join(dict.fromkeys(devices)), style="heading"),
        Line(f"{time(comparison['before_busy_us'])} -> {time(comparison['after_busy_us'])}{change} {per}", "Busy"),
        *(
            Line(f"{scaled(flops)}FLOP: {move.replace('_', ' ').replace('cuda', 'CUDA')}", "Moved")
            for move, flops in comparison["moved_flops"].items()
        ),
        Line("Largest changes; the speed-up is for one call", style="heading"),
        grid(rows[:_SHOWN], _COLUMNS),
    ]
    return blocks + [Line(f"{len(rows) - _SHOWN} more rows with --format csv", " ")] * (len(rows) > _SHOWN)
