"""`analyze` and `convert`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchflops.cli import terminal
from torchflops.cli.reading import (
    TABLE_ROWS,
    capture_option,
    folds,
    formulas_option,
    is_long,
    load_formulas,
    read_report,
    table_options,
    without_blas_threads,
)
from torchflops.cli.terminal import force_option, hardware_option
from torchflops.errors import TorchflopsError, say
from torchflops.files import check_trace_name, checked_output, timestamped, write_text
from torchflops.names import METER_VIEWS, PLOTS

if TYPE_CHECKING:
    from torchflops.api import MeterReport, Report
    from torchflops.trace import Trace


class _ListingViews(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Lists the views. Other commands' help does not wait for them to load."""
        from torchflops.analysis.reports.views.catalogue import VIEWS

        with formatter.section("Views, with a row for each"):
            formatter.write_dl([(view.name, view.meaning) for view in VIEWS.values()])
        with formatter.section("Views of a meter's file"):
            formatter.write_text(", ".join(METER_VIEWS))


@click.command(cls=_ListingViews)
@click.argument("traces", nargs=-1, required=True, metavar="TRACE...")
@table_options()
@click.option(
    "--plot",
    metavar="KIND",
    help=f"For -o FILE.png or .svg: {', '.join(PLOTS)}.  [default: roofline; for a meter, mfu]",
)
@hardware_option
@click.option("--mfu-peak", metavar="PRECISION|TFLOPS", help="MFU's reference.  [default: dense 16-bit tensor]")
@formulas_option
@capture_option
@click.option("--scheduler", metavar="ADDRESS", help="Analyse a job's files on this Dask cluster.")
def analyze(
    traces: Sequence[str],
    by: Sequence[str],
    depth: int | None,
    fold: bool | None,
    step: Sequence[str],
    label: Sequence[str],
    form: str | None,
    output: Path | None,
    plot: str | None,
    top: int,
    hardware: str | None,
    mfu_peak: str | None,
    formulas: Sequence[Path],
    capture: Sequence[str],
    scheduler: str | None,
) -> None:
    """Report a trace's FLOP/s against the hardware's peak, and why it falls short.

    TRACE is Parquet, Kineto's JSON, nsys's file, ncu's or a meter's CSV, or a folder, archive, glob or URL.
    """
    without_blas_threads()
    from torchflops.api import Report

    chosen = terminal.chosen_format(form, output, ("table", "csv", "json", "html", "plot"))
    view = ",".join(by) if by else None
    _check_options(traces, view, depth, formulas)
    if by and chosen in ("html", "plot"):
        raise TorchflopsError("--by gives a table, CSV or JSON; a page has every view, and --plot chooses a picture")
    if plot and chosen != "plot":
        raise TorchflopsError("--plot needs -o FILE.png or -o FILE.svg")
    output = output and checked_output(output, overwrite=True, inputs=[*traces, hardware or "", *formulas])
    load_formulas(formulas)
    report = read_report(traces, step, label, hardware, mfu_peak, scheduler, capture)
    output = output and checked_output(output, overwrite=True, inputs=report.inputs)
    if chosen == "html":
        terminal.emit([report.to_html()], output)
    elif chosen == "plot":
        report.plot(plot, output) if plot else report.plot(path=output)
        say(f"wrote {output}")
    elif isinstance(report, Report):
        show_report(report, chosen, view, output, top, depth, folds(fold, chosen))
    else:
        _show_meter_report(report, chosen, view, output, top)


def _check_options(sources: Sequence[str], view: str | None, depth: int | None, formulas: Sequence[Path]) -> None:
    """Before the reading, which may be long."""
    from torchflops.analysis.reports.views.catalogue import view_named
    from torchflops.api import refuse_trace_options
    from torchflops.readers.meter.listing import meter_files

    if (view or formulas) and meter_files(sources):
        from torchflops.analysis.reports.meter.views import meter_view

        refuse_trace_options(formulas=formulas, depth=depth)
        meter_view(view or METER_VIEWS[0])
    elif view is not None or depth:
        view_named("precision" if view is None else view, depth)


def show_report(
    report: "Report",
    form: str | None,
    view: str | None = None,
    output: Path | None = None,
    top: int = TABLE_ROWS,
    depth: int | None = None,
    fold: bool = False,
) -> None:
    from torchflops.analysis.render.layout import report_blocks, view_blocks
    from torchflops.analysis.reports.views.catalogue import view_named

    results, chosen = report.results, view_named(view or "precision", depth, fold)
    if view:
        terminal.show(
            form, lambda: view_blocks(results, chosen, top), lambda: chosen.build(results).table, None, output
        )
    else:
        terminal.show(
            form, lambda: report_blocks(results), lambda: chosen.build(results).table, lambda: results.summary, output
        )


def _show_meter_report(report: "MeterReport", form: str, view: str | None, output: Path | None, top: int) -> None:
    from torchflops.analysis.render.meter.layout import meter_blocks, view_blocks
    from torchflops.analysis.reports.meter.views import meter_view

    results, chosen = report.results, meter_view(view or METER_VIEWS[0])
    terminal.show(
        form,
        lambda: view_blocks(results, chosen, top) if view else meter_blocks(results.summary),
        lambda: chosen.build(results).table,
        None if view else lambda: results.summary,
        output,
    )


@click.command
@click.argument("trace")
@click.option("--output", "-o", type=Path, metavar="FILE", help="Parquet, or .json[.gz] for a Perfetto timeline.")
@force_option
@formulas_option
@capture_option
def convert(trace: str, output: Path | None, force: bool, formulas: Sequence[Path], capture: Sequence[str]) -> None:
    """Turn a stock trace into Parquet, or any trace into a timeline with FLOPs on each kernel.

    TRACE is Kineto's JSON, nsys's file, ncu's CSV, or Parquet.
    """
    from torchflops.readers.captures import read_captures
    from torchflops.readers.listing import trace_files
    from torchflops.readers.opening import read_traces
    from torchflops.trace.captures import with_captures

    captures = trace_files(capture).files
    path = checked_output(output or timestamped("torchflops"), overwrite=force, inputs=[trace, *captures])
    if not path.name.lower().endswith((".json", ".json.gz")):
        check_trace_name(path)
    load_formulas(formulas)
    with terminal.progress_bar("reading", is_long) as progress:
        traces, captured = read_traces(trace, progress=progress), read_captures(captures)
    paths = [path]
    if traces[1:]:
        stem, dot, suffix = path.name.partition(".")
        names = (f"{stem}.process{number}{dot}{suffix}" for number in range(len(traces)))
        paths = [checked_output(path.with_name(name), overwrite=force, inputs=[trace]) for name in names]
    for read, own in zip(traces, paths, strict=True):
        terminal.warn(read.metadata.notes)
        _write(with_captures(read, captured), own, force)
        say(f"wrote {own}")


def _write(trace: "Trace", path: Path, force: bool) -> None:
    if path.name.lower().endswith((".json", ".json.gz")):
        from torchflops.analysis.formulas.declared import registered_formulas
        from torchflops.analysis.render.timeline import timeline_chunks

        write_text(path, timeline_chunks(trace, registered_formulas()), overwrite=force)
    else:
        from torchflops.trace.parquet import write_parquet

        write_parquet(trace, path, overwrite=force)
