"""The report as one HTML page that needs no network, and as a fragment for a notebook."""

import base64
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

import jinja2
from matplotlib.figure import Figure

from torchflops.analysis.data import DATA
from torchflops.analysis.render import layout
from torchflops.analysis.render.blocks import Block, grid
from torchflops.analysis.render.plots import NothingToPlotError, draw, render
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.views.catalogue import VIEWS
from torchflops.analysis.reports.views.ranks import RANK_VIEW
from torchflops.analysis.reports.views.sheet import View
from torchflops.errors import printable
from torchflops.names import PLOTS

MOST_ROWS = 300
_LONGEST_TEXT = 2000


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(DATA), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {
        "saving": layout.saving_text,
        "where": layout.where_text,
        "printable": printable,
        "longest": _LONGEST_TEXT,
    }
    return environment


def render_fragment(blocks: list[Block]) -> str:
    return _templates().get_template("blocks.html").render(fragment=blocks)


def render_page(results: Results) -> str:
    return filled_page(
        _plots(results),
        notes=results.notes,
        answer=layout.report_blocks(results, with_findings=False),
        findings=results.summary["findings"],
        tables=list(_tables(results)),
    )


def filled_page(figures: Iterable[Figure], **parts: Any) -> str:
    return _templates().get_template("page.html").render(plots=list(map(_image, figures)), **parts)


def _image(figure: Figure) -> tuple[str, str]:
    """With its description. As an image, so that no text in it is part of the page."""
    render(figure, svg := io.BytesIO(), "svg")
    return figure.axes[0].get_title("left"), base64.b64encode(svg.getvalue()).decode()


def _plots(results: Results) -> Iterator[Figure]:
    for kind in PLOTS:
        with suppress(NothingToPlotError):
            yield draw(results, kind)


def _tables(results: Results) -> Iterator[dict[str, Any]]:
    for view in filter(attrgetter("title"), VIEWS.values()):
        sheet, key = view.build(results), view.key or view.shown[0]
        rows = sheet[:MOST_ROWS].rows()
        if any(row.get(key.name) is not None for row in rows) and _has_something_to_say(results, view):
            yield {"view": view.name, "heading": view.title, "grid": grid(rows, view.shown), "total": len(sheet)}


def _has_something_to_say(results: Results, view: View) -> bool:
    return len(results.job.digest.processes) > 1 if view is RANK_VIEW else not layout.unrecorded_places(results, view)
