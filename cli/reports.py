"""`analyze`, `convert` and `compare`."""

import os
import re
import runpy
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from torchflops.cli import terminal
from torchflops.cli.terminal import ForceOption, FormatOption, HardwareOption
from torchflops.errors import TorchflopsError, say
from torchflops.files import checked_output, timestamped, write_text
from torchflops.names import METER_VIEWS, PLOTS

if TYPE_CHECKING:
    from torchflops.api import MeterReport, Report

StepOption = Annotated[
    list[str] | None, typer.Option("--step", metavar="N[-M]", help="Only these steps; a list, or repeat it.")
]
LabelOption = Annotated[
    list[str] | None, typer.Option("--label", metavar="NAME", help="Only work under this label; repeat for more.")
]
FormulasOption = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A Python file that calls torchflops.register_formula.")
]
CaptureOption = Annotated[
    list[str] | None,
    typer.Option(metavar="TRACE", help="Where the replayed CUDA graphs were captured: a file, folder or glob."),
]
ReportOutput = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here; the extension picks the format.")
]

_TABLE_ROWS = 40
_LARGE_FILE_BYTES = 2**23


class AnalyzeCommand(TyperCommand):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Lists the views. Other commands' help does not wait for them to load."""
        from torchflops.analysis.reports.views.catalogue import VIEWS

        with formatter.section("Views, with a row for each"):
            formatter.write_dl([(view.name, view.meaning) for view in VIEWS.values()])
        with formatter.section("Views of a meter's file"):
            formatter.write_text(", ".join(METER_VIEWS))


def analyze(
    traces: Annotated[
        list[str],
        typer.Argument(
            metavar="TRACE...", help="Parquet, Kineto's JSON, ncu's or a meter's CSV, or a folder, glob or URL."
        ),
    ],
    by: Annotated[str | None, typer.Option(metavar="VIEW", help="One of the views below.")] = None,
    step: StepOption = None,
    label: LabelOption = None,
    form: FormatOption = None,
    output: ReportOutput = None,
    plot: Annotated[
        str | None,
        typer.Option(
            metavar="KIND", help=f"For -o FILE.png or .svg: {', '.join(PLOTS)}.  [default: roofline; for a meter, mfu]"
        ),
    ] = None,
    top: Annotated[
        int, typer.Option(min=0, help="Rows in a --by table; 0 shows all. CSV and JSON always hold all.")
    ] = _TABLE_ROWS,
    hardware: HardwareOption = None,
    mfu_peak: Annotated[
        str | None, typer.Option(metavar="PRECISION|TFLOPS", help="MFU's reference.  [default: dense 16-bit tensor]")
    ] = None,
    formulas: FormulasOption = None,
    capture: CaptureOption = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Analyse a job's files on this Dask cluster.")
    ] = None,
) -> None:
    """Report a trace's FLOP/s against the hardware's peak, and why it falls short."""
    _without_blas_threads()
    from torchflops.api import Report

    chosen = terminal.chosen_format(form, output, ("table", "csv", "json", "html", "plot"))
    _check_options(traces, by, formulas)
    if by and chosen in ("html", "plot"):
        raise TorchflopsError("--by gives a table, CSV or JSON; a page has every view, and --plot chooses a picture")
    if plot and chosen != "plot":
        raise TorchflopsError("--plot needs -o FILE.png or -o FILE.svg")
    other_inputs = [hardware or "", *(formulas or ())]
    output = output and checked_output(output, overwrite=True, inputs=[*traces, *other_inputs])
    _load_formulas(formulas)
    report = _report(traces, step, label, hardware, mfu_peak, scheduler, capture)
    output = output and checked_output(output, overwrite=True, inputs=report.inputs)
    if chosen == "html":
        terminal.emit([report.to_html()], output)
    elif chosen == "plot":
        report.plot(plot, output) if plot else report.plot(path=output)
        say(f"wrote {output}")
    elif isinstance(report, Report):
        show_report(report, chosen, by, output, top)
    else:
        _show_meter_report(report, chosen, by, output, top)


def _check_options(sources: list[str], view: str | None, formulas: list[Path] | None) -> None:
    """Before the reading, which may be long."""
    from torchflops.analysis.reports.views.catalogue import view_named
    from torchflops.api import refuse_trace_options
    from torchflops.readers.meter.listing import meter_files

    if (view or formulas) and meter_files(sources):
        from torchflops.analysis.reports.meter.views import meter_view

        refuse_trace_options(formulas=formulas)
        meter_view(view or METER_VIEWS[0])
    elif view:
        view_named(view)


def show_report(
    report: "Report", form: str | None, view: str | None = None, output: Path | None = None, top: int = _TABLE_ROWS
) -> None:
    from torchflops.analysis.render.layout import report_blocks, view_blocks
    from torchflops.analysis.reports.views.catalogue import view_named

    results, chosen = report.results, view_named(view or "precision")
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


def convert(
    trace: Annotated[str, typer.Argument(help="Kineto's JSON, ncu's CSV, or Parquet.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Parquet, or .json[.gz] for a Perfetto timeline."),
    ] = None,
    force: ForceOption = False,
    formulas: FormulasOption = None,
    capture: CaptureOption = None,
) -> None:
    """Turn a stock trace into Parquet, or any trace into a timeline with FLOPs on each kernel."""
    from torchflops.readers.captures import read_captures
    from torchflops.readers.listing import trace_files
    from torchflops.readers.opening import read_trace
    from torchflops.trace.captures import with_captures

    captures = trace_files(capture or [])
    path = checked_output(output or timestamped("torchflops"), overwrite=force, inputs=[trace, *captures])
    _load_formulas(formulas)
    with terminal.progress_bar("reading", _is_long) as progress:
        read = with_captures(read_trace(trace, progress=progress), read_captures(captures))
    terminal.warn(read.metadata.notes)
    if path.name.lower().endswith((".json", ".json.gz")):
        from torchflops.analysis.formulas.declared import registered_formulas
        from torchflops.analysis.render.timeline import timeline_chunks

        write_text(path, timeline_chunks(read, registered_formulas()), overwrite=force)
    else:
        from torchflops.trace.parquet import write_parquet

        write_parquet(read, path, overwrite=force)
    say(f"wrote {path}")


def compare(
    before: str,
    after: str,
    max_slowdown: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="Exit with 1 if a step's busy time grew by more.")
    ] = None,
    step: StepOption = None,
    label: LabelOption = None,
    form: FormatOption = None,
    output: ReportOutput = None,
    formulas: FormulasOption = None,
) -> None:
    """Line two runs up by operator and shape."""
    _without_blas_threads()
    chosen = terminal.chosen_format(form, output, ("table", "csv", "json"))
    if max_slowdown != max_slowdown:
        raise TorchflopsError("--max-slowdown must be a number")
    _load_formulas(formulas)
    reports = [_compared(trace, step, label) for trace in (before, after)]
    output = output and checked_output(
        output, overwrite=True, inputs=[name for report in reports for name in report.inputs]
    )

    from torchflops.analysis.render.compare_layout import comparison_blocks
    from torchflops.analysis.reports import compare as comparing
    from torchflops.columns import Table

    runs = [report.results for report in reports]
    if max_slowdown is not None:
        comparing.check_comparable(*runs)
    result = comparing.compare(*runs)
    terminal.show(
        chosen,
        lambda: comparison_blocks(result),
        lambda: Table.from_records(result["operators"], ["op"]),
        lambda: result,
        output,
    )
    if max_slowdown is not None and (result["slowdown_pct"] or 0) > max_slowdown:
        say(
            f"failed: busy time a {result['per']} grew by {result['slowdown_pct']:.1f}%, more than the "
            f"{max_slowdown:g}% allowed"
        )
        raise typer.Exit(1)


def _compared(trace: str, steps: list[str] | None, labels: list[str] | None) -> "Report":
    from torchflops.api import Report

    if not isinstance(report := _report([trace], steps, labels), Report):
        raise TorchflopsError(f"compare lines up operators, and {trace} is from a meter, which sees only steps")
    return report


def _report(
    traces: list[str],
    steps: list[str] | None,
    labels: list[str] | None,
    hardware: str | None = None,
    mfu_peak: str | None = None,
    scheduler: str | None = None,
    capture: list[str] | None = None,
) -> "Report | MeterReport":
    from torchflops.api import analyze

    with terminal.progress_bar("reading", _is_long) as progress:
        report = analyze(
            traces,
            step=_steps(steps),
            label=labels,
            hardware=hardware,
            mfu_peak=mfu_peak,
            capture=capture,
            scheduler=scheduler,
            progress=progress,
        )
    terminal.warn(report.notes)
    return report


def _without_blas_threads() -> None:
    """The analysis needs no BLAS, whose threads are slow to start. Call this before NumPy loads."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _is_long(total: int) -> bool:
    """`total` is the bytes of one file, or the number of a job's files."""
    return total > _LARGE_FILE_BYTES or 8 < total < 2**14


def _steps(texts: list[str] | None) -> list[int]:
    steps: list[int] = []
    for text in ",".join(texts).split(",") if texts else ():
        found = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", text)
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise TorchflopsError(f"--step takes numbers and ranges such as 3,5-8, not {text!r}")
        if len(span) > 10**6:
            raise TorchflopsError(f"--step takes ranges of up to a million steps, not {text!r}")
        steps += span
    return steps


def _load_formulas(files: list[Path] | None) -> None:
    for file in files or ():
        try:
            runpy.run_path(str(file))
        except Exception as error:
            raise TorchflopsError(f"cannot load formulas from {file}: {type(error).__name__}: {error}") from error
