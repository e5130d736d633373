"""Tables and pictures whose figures are fixed, whatever the reader chooses."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import Any

from torchflops.analysis.metrics.job import number_ranges
from torchflops.analysis.render.blocks import Block, Grid, Line
from torchflops.analysis.render.page.document import Panel, Section, name_of
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.results import Results
from torchflops.columns import Coded
from torchflops.errors import printable

_LONGEST_NAME, _LONGEST_WHOLE = 120, 2000
_ABSENT = {f.OP: "(no operator)", f.STEP: "(outside steps)", f.PHASE: "(launched before the trace)"}


def heading_of(field: Field, is_text: bool) -> Panel:
    return {"name": field.name, "heading": field.heading, "meaning": field.meaning, "isText": is_text}


def absent(field: Field) -> str:
    return _ABSENT.get(field, f"(no {field.heading})")


def names_column(field: Field, names: Coded[Any], otherwise: str) -> Panel:
    """Names that are shortened to the same text are numbered, and each keeps its whole form."""
    names, seen = names.distinct(), Counter[str]()
    texts, whole = [], []
    for name in names.values:
        text = otherwise if name is None else field.text(name)
        text = text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"
        seen[text] += 1
        texts.append(text + f" ({seen[text]})" * (seen[text] > 1))
        is_shortened = name is not None and field != f.UNIT and text != printable(str(name))
        whole.append(printable(str(name))[:_LONGEST_WHOLE] if is_shortened else None)
    return heading_of(field, True) | {"codes": names.codes, "texts": texts, "whole": whole if any(whole) else None}


def table(name: str, title: str, grid: Grid) -> Panel:
    def column(field: Field) -> Panel:
        values, is_first = [row.get(field.name) for row in grid.rows], field == grid.columns[0]
        if grid.is_text(field):
            return names_column(field, Coded.of(values), absent(field) if is_first else "-")
        texts = Coded.of(
            absent(field) if is_first and row.get(field.name) is None else grid.cell(row, field) for row in grid.rows
        )
        return heading_of(field, False) | {"codes": texts.codes, "texts": texts.values, "values": values}

    return {
        "kind": "table",
        "id": name,
        "title": title,
        "size": len(grid.rows),
        "columns": list(map(column, grid.columns)),
    }


def table_section(name: str, title: str, about: str, grid: Grid, figures: Sequence[Panel] = ()) -> Section:
    return Section(name, title, about, figures=figures, panels=[table(name, title, grid)])


def tables_of(blocks: Sequence[Block], name: str) -> Iterator[Section]:
    """A section for each table among the blocks, under the heading before it."""
    numbers = count(1)
    for before, block in pairwise(blocks):
        if isinstance(block, Grid) and isinstance(before, Line):
            title, _, about = before.text.partition(": ")
            yield table_section(f"{name}{next(numbers)}", title.partition(";")[0], about, block)


def series(
    title: str,
    about: str,
    labels: Sequence[object],
    form: str,
    *named: tuple[str, str, Sequence[Any]],
    **options: object,
) -> Panel:
    """Each of `named` is a name, a colour and a value for each label. `form` names a format in format.js."""
    return {"kind": "series", "title": title, "about": about, "format": form, **options} | {
        "labels": [printable(str(label)) for label in labels],
        "series": [{"name": printable(name), "colour": colour, "values": values} for name, colour, values in named],
    }


def title_of(run: Results, folders: int = 0) -> str:
    """Its files, and the steps and labels that it is narrowed to."""
    steps, labels = run.selection.steps, run.selection.labels
    chosen = [f"step {number_ranges(sorted(steps))}"] * bool(steps) + [f"label {each}" for each in sorted(labels)]
    return ", ".join([name_of([process.name for process in run.job.digest.processes], folders), *chosen])
