"""`analyze` and `compare`, and the reports that the first returns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torchflops.analysis.devices.choice import choose_hardware
from torchflops.analysis.devices.hardware import Hardware
from torchflops.analysis.formulas.declared import registered_formulas
from torchflops.analysis.metrics.analysis import Assumptions
from torchflops.analysis.metrics.digest import Selection
from torchflops.analysis.metrics.mfu import ReferencePeak
from torchflops.analysis.metrics.sources import ManyFiles, OneTrace, SharedFile, Source
from torchflops.analysis.render.export import to_frame
from torchflops.analysis.render.layout import report_blocks
from torchflops.analysis.render.text import as_text
from torchflops.analysis.reports.findings.ranking import RankedFinding
from torchflops.analysis.reports.records import Summary
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.views.catalogue import view_named
from torchflops.errors import TorchflopsError
from torchflops.files import StrPath, checked_output, saved_text
from torchflops.readers.captures import read_captures
from torchflops.readers.listing import named, trace_files
from torchflops.readers.meter.listing import meter_files
from torchflops.readers.opened import Progress
from torchflops.readers.opening import read_traces
from torchflops.trace import Trace

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from torchflops.analysis.reports.meter.records import MeterSummary
    from torchflops.analysis.reports.meter.results import MeterResults
    from torchflops.derived import Comparison, Projection

Steps = int | Iterable[int] | None
Labels = str | Iterable[str] | None
Views = str | Sequence[str]
_PATHS = (str, os.PathLike, list, tuple)


def analyze(
    source: Any,
    *,
    hardware: StrPath | None = None,
    step: Steps = None,
    label: Labels = None,
    mfu_peak: str | float | None = None,
    capture: StrPath | Sequence[StrPath] | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Report | MeterReport:
    """Joins FLOP counts with kernel durations.

    `source` is a trace (Parquet, Kineto's JSON, Nsight Systems' file or Nsight Compute's CSV), a folder, glob, URL or
    list of them, a finished recording, or a finished `torch.profiler.profile`.

    `hardware` names a device or a device file, and `mfu_peak` a precision
    or a number of TFLOP/s. `capture` names traces in which the CUDA graphs that it replays were captured.
    `scheduler` is the address of a Dask cluster to analyse a job's files on.

    The CSV that a meter wrote, or those of a job's ranks, give a `MeterReport`.
    """
    metered = meter_files(source) if isinstance(source, _PATHS) else None
    if not metered:
        return analyze_traces(source, hardware, step, label, mfu_peak, capture, scheduler, progress)
    refuse_trace_options(label=label, capture=capture, scheduler=scheduler)

    from torchflops.analysis.metrics.meter.peak import chosen_peak
    from torchflops.analysis.metrics.meter.runs import read_job
    from torchflops.analysis.reports.meter.results import MeterResults

    peak = chosen_peak(None if hardware is None else choose_hardware(hardware), ReferencePeak.of(mfu_peak))
    return MeterReport(MeterResults(read_job(metered, progress), peak, Selection.of(step, None).steps), metered)


def compare(before: Any, after: Any, *, step: Steps = None, label: Labels = None) -> Comparison:
    """Lines two runs up. Each is a `Report`, or anything that `analyze` takes."""
    from torchflops.analysis.reports.compare.runs import TwoRuns
    from torchflops.derived import Comparison

    reports = [
        each.narrowed(step=step, label=label)
        if isinstance(each, Report | MeterReport)
        else analyze(each, step=step, label=label)
        for each in (before, after)
    ]
    runs = TwoRuns(*(of_a_trace(each, "compare").results for each in reports))
    return Comparison(runs, [name for each in reports for name in each.inputs])


def of_a_trace(report: Report | MeterReport, command: str) -> Report:
    if isinstance(report, MeterReport):
        raise TorchflopsError(
            f"{command} needs operators, and {report.inputs[0]} is from a meter, which sees only steps"
        )
    return report


def refuse_trace_options(**options: object) -> None:
    if given := [name for name, value in options.items() if value]:
        raise TorchflopsError(
            f"--{given[0]} needs a trace, which `torchflops record` makes; a meter's file has only steps"
        )


def analyze_traces(
    source: Any,
    hardware: StrPath | None = None,
    step: Steps = None,
    label: Labels = None,
    mfu_peak: str | float | None = None,
    capture: StrPath | Sequence[StrPath] | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Report:
    captures = trace_files(capture or []).files
    peaks = None if hardware is None else choose_hardware(hardware)
    assumptions = Assumptions(registered_formulas(), peaks, read_captures(captures))
    reference, selection = ReferencePeak.of(mfu_peak), Selection.of(step, label)
    if not isinstance(source, _PATHS):
        profile = OneTrace(_trace_of(source), "profile", assumptions)
        return Report(Results.of(profile, selection, reference), ["profile", *captures])
    files, notes = trace_files(source)
    files = [each for each in files if each not in captures] or files  # one folder may hold both
    if not files:
        raise TorchflopsError("no trace was given")
    traces: Source = ManyFiles(files, assumptions, scheduler, progress, notes)
    if files == named(source) and len(files) == 1 and not scheduler:
        read = read_traces(files[0], progress=progress)
        traces = SharedFile(read, files[0], assumptions) if read[1:] else OneTrace(read[0], files[0], assumptions)
    return Report(Results.of(traces, selection, reference), files + captures)


def report_on(trace: Trace, name: str, hardware: Hardware | None = None) -> Report:
    """For a trace that has just been made."""
    source = OneTrace(trace, name, Assumptions(registered_formulas(), hardware))
    return Report(Results.of(source, Selection(), ReferencePeak()), [name])


def _trace_of(source: Any) -> Trace:
    if not any(hasattr(source, name) for name in ("profiler", "kineto_results")):
        raise TorchflopsError(
            f"analyze takes a path, a recording or a finished torch.profiler.profile, not {type(source).__name__}"
        )

    from torchflops.capture.profiles import last_cycle_of

    return last_cycle_of(source)


class Report:
    """The views, findings and pictures of a trace or a job."""

    def __init__(self, results: Results, inputs: Sequence[str]) -> None:
        self.results = results
        self.inputs = [name for name in inputs if name not in results.job.foreign]

    def by(
        self, view: Views, *, depth: int | None = None, fold: bool = False, step: Steps = None, label: Labels = None
    ) -> pd.DataFrame:
        """A view as a DataFrame: `precision`, `op`, `shape`, `module`, `line`, `step`, ..., or a list to combine.

        `depth` rolls modules up to so many parts of their paths, and `fold` gives repeated layers one row.
        """
        return to_frame(view_named(view, depth, fold).build(self.results.narrowed(Selection.of(step, label))))

    def narrowed(self, *, step: Steps = None, label: Labels = None) -> Report:
        """The report on some steps or labels."""
        return Report(self.results.narrowed(Selection.of(step, label)), self.inputs)

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers: a partial recording, missing kernels, missing ranks."""
        return self.results.notes

    @property
    def summary(self) -> Summary:
        """The default report as plain data, as `--format json` prints it."""
        return self.results.summary

    @property
    def findings(self) -> list[RankedFinding]:
        """What to change, with the largest estimated saving first."""
        return list(self.summary["findings"])

    def project(self, to: StrPath) -> Projection:
        """An estimate for another GPU: one that `torchflops devices` lists, or a device file."""
        from torchflops.analysis.reports.projection import Elsewhere
        from torchflops.derived import Projection

        return Projection(Elsewhere(self.results, choose_hardware(to)), [*self.inputs, os.fspath(to)])

    def plot(self, kind: str = "roofline", path: StrPath | None = None) -> Figure:
        """A matplotlib figure: `roofline`, `sizes`, `units`, `threads` or `time`. Also saved if `path` is given."""
        from torchflops.analysis.render.plots import draw

        return _saved_figure(draw(self.results, kind), path, self.inputs)

    def to_html(self, path: StrPath | None = None) -> str:
        """One self-contained page; also saved if `path` is given."""
        from torchflops.analysis.render.page.report import report_page

        return saved_text(report_page(self.results), path, self.inputs)

    def __repr__(self) -> str:

        return as_text(report_blocks(self.results))

    def _repr_html_(self) -> str:
        from torchflops.analysis.render.page.document import fragment

        return fragment(report_blocks(self.results))


class MeterReport:
    """MFU over a metered run, with its slow stretches and slow ranks."""

    def __init__(self, results: MeterResults, inputs: Sequence[str]) -> None:
        self.results, self.inputs = results, inputs

    def by(self, view: str, *, step: Steps = None, label: Labels = None) -> pd.DataFrame:
        """A view as a DataFrame: `stage`, `stretch`, `rank` or `step`."""
        from torchflops.analysis.reports.meter.views import meter_view

        return to_frame(meter_view(view).build(self.narrowed(step=step, label=label).results))

    def narrowed(self, *, step: Steps = None, label: Labels = None) -> MeterReport:
        """The report on some steps."""
        refuse_trace_options(label=label)
        return MeterReport(self.results.narrowed(Selection.of(step, None).steps), self.inputs)

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers: missing ranks, lines that were cut short."""
        return self.results.job.notes

    @property
    def summary(self) -> MeterSummary:
        """The default report as plain data, as `--format json` prints it."""
        return self.results.summary

    def plot(self, kind: str = "mfu", path: StrPath | None = None) -> Figure:
        """MFU over time as a matplotlib figure, or FLOP/s where no peak is known. Also saved if `path` is given."""
        from torchflops.analysis.render.meter.plot import draw

        if kind != "mfu":
            raise TorchflopsError(f"a meter's file has no plot {kind!r}; its only one is mfu")
        return _saved_figure(draw(self.results), path, self.inputs)

    def to_html(self, path: StrPath | None = None) -> str:
        """One self-contained page; also saved if `path` is given."""
        from torchflops.analysis.render.meter.page import meter_page

        return saved_text(meter_page(self.results, self.inputs), path, self.inputs)

    def __repr__(self) -> str:
        from torchflops.analysis.render.meter.layout import meter_blocks

        return as_text(meter_blocks(self.summary))

    def _repr_html_(self) -> str:
        from torchflops.analysis.render.meter.layout import meter_blocks
        from torchflops.analysis.render.page.document import fragment

        return fragment(meter_blocks(self.summary))


def _saved_figure(figure: Figure, path: StrPath | None, inputs: Sequence[str]) -> Figure:
    from torchflops.analysis.render.plots import save

    if path is not None:
        save(figure, checked_output(path, overwrite=True, inputs=inputs))
    return figure
