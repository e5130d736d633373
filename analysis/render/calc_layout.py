"""What `torchflops calc` prints."""

from typing import Any

from torchflops.analysis.render.blocks import Block, Line
from torchflops.analysis.reports.formatting import percent, scaled, significant


def calc_blocks(result: dict[str, Any]) -> list[Block]:
    epilogue = f" + {result['epilogue_flops']:,} for alpha and beta = {result['total_flops']:,}" * bool(
        result["epilogue_flops"]
    )
    blocks: list[Block] = [
        Line(f"{result['flops']:,}{epilogue} FLOP", "Work"),
        Line(f"{scaled(result['flops_per_second'])}FLOP/s", "Rate"),
    ]
    if "hardware" in result:
        peak = (
            f"{result['hardware']}'s dense {result['precision'] or 'highest'} peak of "
            f"{significant(result['peak_tflops'])} TFLOP/s"
        )
        blocks.append(
            Line(f"{percent(result['peak_pct'])} of {peak}: {'' if result['plausible'] else 'not '}plausible", "Peak")
        )
    return blocks
