"""`compare` and `project`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from torchflops.cli import terminal
from torchflops.cli.reading import (
    capture_option,
    folds,
    formulas_option,
    load_formulas,
    read_report,
    table_options,
    without_blas_threads,
)
from torchflops.cli.terminal import hardware_option
from torchflops.errors import TorchflopsError, say
from torchflops.files import checked_output


@click.command
@click.argument("before")
@click.argument("after")
@click.option(
    "--max-slowdown", type=float, metavar="PERCENT", help="Exit with 1 if a step's time or its busy time grew by more."
)
@table_options(rows=12)
@formulas_option
def compare(
    before: str,
    after: str,
    max_slowdown: float | None,
    by: Sequence[str],
    depth: int | None,
    fold: bool | None,
    top: int,
    step: Sequence[str],
    label: Sequence[str],
    form: str | None,
    output: Path | None,
    formulas: Sequence[Path],
) -> None:
    """Show what changed between two runs, and fail on a slowdown."""
    without_blas_threads()
    from torchflops.analysis.render.compare_layout import caveats, change_blocks, comparison_blocks
    from torchflops.analysis.reports.compare.gate import check_comparable
    from torchflops.analysis.reports.compare.runs import TwoRuns
    from torchflops.analysis.reports.views.catalogue import views_named
    from torchflops.analysis.reports.views.sheet import Tree
    from torchflops.api import of_a_trace
    from torchflops.derived import Comparison

    chosen = _format(form, output, by)
    if max_slowdown != max_slowdown:
        raise TorchflopsError("--max-slowdown must be a number")
    tree = Tree(depth, folds(fold, chosen))
    views = [each.name for each in views_named(by or "shape", tree)]
    load_formulas(formulas)
    old, new = (of_a_trace(read_report([trace], step, label), "compare") for trace in (before, after))
    output = output and checked_output(output, overwrite=True, inputs=[*old.inputs, *new.inputs, *formulas])
    runs = TwoRuns(old.results, new.results)
    if max_slowdown is not None:
        check_comparable(runs.before, runs.after, "--max-slowdown")
    sheet = runs.by(by or "shape", tree)
    terminal.show(
        chosen,
        lambda: change_blocks(sheet, top) + caveats(runs, views) if by else comparison_blocks(runs, top),
        lambda: sheet.table,
        None if by else lambda: runs.summary,
        output,
        Comparison(runs, []).to_html,
    )
    if max_slowdown is not None and (slowdown := runs.summary["slowdown_pct"] or 0) > max_slowdown:
        what = runs.summary["slowdown_of"].replace("busy time", f"busy time a {runs.per}")
        say(f"failed: {what} grew by {slowdown:.1f}%, more than the {max_slowdown:g}% allowed")
        sys.exit(1)


@click.command
@click.argument("traces", nargs=-1, required=True, metavar="TRACE...")
@click.option("--to", required=True, metavar="NAME|FILE", help="A GPU that `devices` lists, or a device file.")
@table_options()
@hardware_option
@formulas_option
@capture_option
def project(
    traces: Sequence[str],
    to: str,
    by: Sequence[str],
    depth: int | None,
    fold: bool | None,
    top: int,
    step: Sequence[str],
    label: Sequence[str],
    form: str | None,
    output: Path | None,
    hardware: str | None,
    formulas: Sequence[Path],
    capture: Sequence[str],
) -> None:
    """Estimate a run's step time and MFU on another GPU, and whether it fits there."""
    without_blas_threads()
    from torchflops.analysis.devices.choice import choose_hardware
    from torchflops.analysis.render.blocks import first_rows
    from torchflops.analysis.render.project_layout import projection_blocks
    from torchflops.analysis.reports.projection import Elsewhere
    from torchflops.analysis.reports.views.catalogue import views_named
    from torchflops.analysis.reports.views.sheet import Tree
    from torchflops.api import of_a_trace
    from torchflops.derived import Projection

    chosen, target = _format(form, output, by), choose_hardware(to)
    views_named(by or "category", tree := Tree(depth, folds(fold, chosen)))
    load_formulas(formulas)
    report = of_a_trace(read_report(traces, step, label, hardware, capture=capture), "project")
    output = output and checked_output(output, overwrite=True, inputs=[*report.inputs, to, hardware or "", *formulas])
    sheet = (elsewhere := Elsewhere(report.results, target)).by(by or "category", tree)
    terminal.show(
        chosen,
        lambda: first_rows(sheet, list(sheet.columns), top) if by else projection_blocks(elsewhere.summary),
        lambda: sheet.table,
        None if by else lambda: elsewhere.summary,
        output,
        Projection(elsewhere, []).to_html,
    )


def _format(form: str | None, output: Path | None, by: Sequence[str]) -> str:
    if (chosen := terminal.chosen_format(form, output, ("table", "csv", "json", "html"))) == "html" and by:
        raise TorchflopsError("--by gives a table, CSV or JSON; a page has every view")
    return chosen
