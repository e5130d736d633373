"""Blocks as plain text."""

import textwrap
from collections.abc import Iterable, Iterator

from torchflops.analysis.render.blocks import Block, Grid, Line
from torchflops.errors import printable

_LEAD = 10
_LONGEST_LINE = 110
_NARROWEST, _WIDEST = 24, 72


def as_text(blocks: Iterable[Block], width: int = 120, bold: bool = False) -> str:
    lines: list[str] = []
    previous: Block | None = None
    for block in blocks:
        is_heading = isinstance(block, Line) and block.style == "heading"
        if previous and (
            isinstance(previous, Grid) or (is_heading and isinstance(previous, Line) and previous.style != "heading")
        ):
            lines.append("")
        own = list(_table(block, width)) if isinstance(block, Grid) else _paragraph(block, width)
        if bold and own and (is_heading or isinstance(block, Grid)):
            own[0] = f"\x1b[1m{own[0]}\x1b[0m"
        lines += own
        previous = block
    return "\n".join(lines)


def _paragraph(line: Line, width: int) -> list[str]:
    lead = f" {line.lead}".ljust(4 if 0 < len(line.lead.strip()) <= 2 else _LEAD) if line.lead else ""
    lead += " " * (bool(lead) and not lead.endswith(" "))
    return textwrap.wrap(
        printable(line.text),
        min(width, _LONGEST_LINE),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
    )


def _table(grid: Grid, width: int) -> Iterator[str]:
    columns = [[field.heading, *(grid.cell(row, field) for row in grid.rows)] for field in grid.columns]
    is_text = list(map(grid.is_text, grid.columns))
    widths = [min(max(map(len, column)), _WIDEST) for column in columns]
    # Names give way before numbers do.
    while (excess := sum(widths) + 2 * len(widths) - 1 - width) > 0 and max(widths) > _NARROWEST:
        widest = widths.index(max(widths))
        widths[widest] -= max(1, min(excess, widths[widest] - _NARROWEST) // 2)
    for row in zip(*columns, strict=True):
        cells = (
            _shortened(text, room).ljust(room) if left else text.rjust(room)
            for text, room, left in zip(row, widths, is_text, strict=True)
        )
        yield (" " + "  ".join(cells)).rstrip()


def _shortened(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - room // 3 - 1] + "…" + text[-(room // 3) :]
