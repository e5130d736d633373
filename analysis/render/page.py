"""The report as one HTML page that needs no network, and as a fragment for a notebook."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jinja2

from torchflops.analysis import views
from torchflops.analysis.kernels import DATA
from torchflops.analysis.render import formatting, layout
from torchflops.analysis.render.plots import NothingToPlotError, draw, render
from torchflops.errors import printable
from torchflops.names import PLOTS

if TYPE_CHECKING:
    from torchflops.analysis.report import Report

MOST_ROWS = 300
_LONGEST_TEXT = 2000
_TABLES = {
    "category": "Time by category",
    "op": "Operators",
    "shape": "Shapes",
    "gap": "Distance from peak, by shape",
    "kernel": "Kernels",
    "counters": "Hardware counters",
    "module": "Modules",
    "label": "Labels",
    "step": "Steps",
    "rank": "Ranks",
}


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(DATA), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals |= {
        "cell": formatting.cell,
        "title": formatting.title,
        "printable": printable,
        "longest": _LONGEST_TEXT,
    }
    return environment


def render_fragment(report: Report) -> str:
    return _templates().get_template("blocks.html").render(fragment=layout.report_blocks(report.summary))


def render_page(report: Report) -> str:
    summary = report.summary
    return (
        _templates()
        .get_template("page.html")
        .render(
            notes=report.notes,
            answer=layout.report_blocks(summary | {"findings": []}),
            findings=summary["findings"],
            plots=list(_plots(report)),
            tables=list(_tables(report)),
        )
    )


def _plots(report: Report) -> Iterator[tuple[str, str]]:
    """As images, so that no text in them is part of the page."""
    for kind in PLOTS:
        try:
            figure = draw(report, kind)
        except NothingToPlotError:
            continue
        render(figure, svg := io.BytesIO(), "svg")
        yield figure.axes[0].get_title("left"), base64.b64encode(svg.getvalue()).decode()


def _tables(report: Report) -> Iterator[dict[str, Any]]:
    for view, heading in _TABLES.items():
        table = report.table(view)
        rows = views.to_records(table[:MOST_ROWS])
        named = any(
            row.get("shape" if view == "gap" else "kernel" if view == "counters" else view) is not None for row in rows
        )
        if named and (view != "rank" or len(rows) > 1):
            yield {
                "view": view,
                "heading": heading,
                "grid": layout.grid(rows, layout.READING_COLUMNS[view]),
                "total": len(table),
            }
