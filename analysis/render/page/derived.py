"""The pages of a comparison and of a projection."""

from collections.abc import Iterator

from torchflops.analysis.render import compare_layout, project_layout
from torchflops.analysis.render.blocks import Grid, grid
from torchflops.analysis.render.layout import unrecorded_places
from torchflops.analysis.render.page.document import Section, document
from torchflops.analysis.render.page.panels import series, table_section, title_of
from torchflops.analysis.render.palette import BLUE, GREY
from torchflops.analysis.reports.compare.runs import TwoRuns
from torchflops.analysis.reports.projection import Elsewhere
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.views.catalogue import VIEWS
from torchflops.analysis.reports.views.sheet import Tree, View

_VIEWS = ("category", "shape", "module", "line", "class", "op", "kernel")
_PER = {"step": "one step on one device", "call": "one call", "run": "the whole run"}


def _views(*runs: Results) -> Iterator[View]:
    return (VIEWS[name] for name in _VIEWS if not any(unrecorded_places(run, VIEWS[name]) for run in runs))


def comparison_page(runs: TwoRuns) -> str:
    rows, about = runs.summary["categories"], f"Times are for {_PER[runs.per]}, and the largest change comes first."
    bars = [(side, colour, [row[f"{side}_us"] for row in rows]) for side, colour in (("before", GREY), ("after", BLUE))]
    figure = series("What explains the change.", about, [row["category"] for row in rows], "time", *bars, across=True)
    sections = [
        Section("answer", "Summary", blocks=compare_layout.opening(runs.summary), figures=[figure] * bool(rows))
    ]
    for view in [VIEWS["shape"]] if runs.per == "call" else _views(runs.before, runs.after):
        for block in compare_layout.change_blocks(runs.by(view.name, Tree(fold=True)), 0):
            if isinstance(block, Grid):
                caveats = [each.text for each in compare_layout.caveats(runs, [view.name])]
                sections.append(table_section(view.name, view.title or "", " ".join([about, *caveats]), block))
    notes = [f"{side}: {note}" for side, run in (("Before", runs.before), ("After", runs.after)) for note in run.notes]
    folders = int(title_of(runs.before) == title_of(runs.after))
    return document(f"{title_of(runs.before, folders)} → {title_of(runs.after, folders)}", notes, sections)


def projection_page(elsewhere: Elsewhere) -> str:
    summary = elsewhere.summary
    rows, about = summary["categories"], f"Times are for {_PER[summary['per']]}."
    bars = [
        (f"measured on {summary['source']}", GREY, [row["measured_us"] for row in rows]),
        (f"projected for {summary['target']}", BLUE, [row["projected_us"] for row in rows]),
    ]
    figure = series("Kernels by category.", about, [row["category"] for row in rows], "time", *bars, across=True)
    sections = [Section("answer", "Summary", blocks=project_layout.opening(summary), figures=[figure])]
    for view in _views(elsewhere.run):
        sheet = elsewhere.by(view.name, Tree(fold=True))
        known = [{name: value for name, value in row.items() if value != "unknown"} for row in sheet.rows()]
        sections.append(table_section(view.name, view.title or "", about, grid(known, list(sheet.columns))))
    return document(f"{title_of(elsewhere.run)} on {summary['target']}", elsewhere.run.notes, sections)
