"""`analyze`, and the report that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torchflops.analysis import views
from torchflops.analysis.hardware import Hardware, choose_hardware
from torchflops.analysis.job import Job, number_ranges, summarize_job, trace_files
from torchflops.analysis.overview import idle_time_ns, judged_rows, overview
from torchflops.analysis.summary import Analysis, Selection
from torchflops.analysis.utilisation import ReferencePeak, step_rows
from torchflops.columns import Table
from torchflops.errors import TorchflopsError
from torchflops.files import StrPath, checked_output, write_text
from torchflops.names import check_view
from torchflops.sources import Progress, read_trace
from torchflops.trace import Trace

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Steps = int | Iterable[int] | None
Labels = str | Iterable[str] | None


def analyze(
    source: Any,
    *,
    hardware: StrPath | None = None,
    step: Steps = None,
    label: Labels = None,
    mfu_peak: str | float | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Report:
    """Joins FLOP counts with kernel durations.

    `source` is a trace (Parquet, Kineto's JSON or Nsight Compute's CSV), a folder, glob, URL or list of them,
    or a finished `torch.profiler.profile`. `hardware` names a device or a device file, and `mfu_peak` a precision
    or a number of TFLOP/s. `scheduler` is the address of a Dask cluster to analyse a job's files on.
    """
    chosen = None if hardware is None else choose_hardware(hardware)
    reference, selection = ReferencePeak.of(mfu_peak), Selection.of(step, label)
    if isinstance(source, str | os.PathLike):
        source = [source]
    elif not isinstance(source, list | tuple):
        return report_on(_trace_of(source), "profile", chosen, selection, reference)
    names = [os.path.expanduser(os.fspath(each)) for each in source]
    files = list(dict.fromkeys(file for name in names for file in trace_files(name) or [name]))
    if not files:
        raise TorchflopsError("no trace was given")
    if len(files) == 1 and files == names and not scheduler:
        return report_on(read_trace(files[0], progress=progress), files[0], chosen, selection, reference)

    def launches(job: Job, selection: Selection) -> Table:
        traces = (Trace(read_trace(each.name).events, each.metadata) for each in job.summary.processes)
        return Table.concat([views.launch_view(Analysis(trace, "", chosen).launches(selection)) for trace in traces])

    return Report(
        lambda each: summarize_job(files, chosen, each, scheduler, progress), launches, selection, reference, files
    )


def report_on(
    trace: Trace,
    name: str,
    hardware: Hardware | None = None,
    selection: Selection = Selection(),  # noqa: B008
    reference: ReferencePeak = ReferencePeak(),  # noqa: B008
) -> Report:
    analysis = Analysis(trace, name, hardware)
    rank, world = trace.metadata.rank, trace.metadata.world_size
    notes = [f"This is rank {rank} of {world}; analyse the folder for the whole job."] if world and world > 1 else []
    return Report(
        lambda each: Job(analysis.summary(each), notes, None),
        lambda _, each: views.launch_view(analysis.launches(each)),
        selection,
        reference,
        [name],
    )


def _trace_of(source: Any) -> Trace:
    if not any(hasattr(source, name) for name in ("profiler", "kineto_results")):
        raise TorchflopsError(f"analyze takes a path or a finished torch.profiler.profile, not {type(source).__name__}")

    from torchflops.capture.profiles import last_cycle_of

    return last_cycle_of(source)


class Report:
    """The views, findings and pictures of a trace or a job."""

    def __init__(
        self,
        summarize: Callable[[Selection], Job],
        launches: Callable[[Job, Selection], Table],
        selection: Selection,
        reference: ReferencePeak,
        inputs: Sequence[str],
    ) -> None:
        self._summarize, self._launches, self._selection, self._reference = summarize, launches, selection, reference
        self.job = summarize(selection)
        self.inputs = [name for name in inputs if name not in self.job.foreign]
        self._check(selection)

    def _check(self, selection: Selection) -> None:
        processes = self.job.summary.processes
        steps = sorted({step for each in processes for step in each.all_steps})
        labels = sorted({label for each in processes for label in each.all_labels})
        if absent := sorted(selection.steps.difference(steps)):
            raise TorchflopsError(
                f"the trace has no step {number_ranges(absent)}; its steps: {number_ranges(steps) or 'none'}"
            )
        if unseen := selection.labels.difference(labels):
            known = ", ".join(map(repr, labels[:20])) + (", ..." if labels[20:] else "")
            raise TorchflopsError(f"nothing ran under the label {min(unseen)!r}; the trace's labels: {known or 'none'}")

    def by(self, view: str, *, step: Steps = None, label: Labels = None) -> pd.DataFrame:
        """A view as a DataFrame: `precision`, `op`, `shape`, `kernel`, `launch`, `label`, `module`, `step`, ..."""
        from torchflops.analysis.render.export import to_frame

        return to_frame(self.narrowed(step=step, label=label).table(view))

    def narrowed(self, *, step: Steps = None, label: Labels = None) -> Report:
        """The report on some steps or labels."""
        asked, own = Selection.of(step, label), self._selection
        selection = Selection(asked.steps or own.steps, asked.labels or own.labels)
        return (
            self
            if selection == own
            else Report(self._summarize, self._launches, selection, self._reference, self.inputs)
        )

    def of_job(self, job: Job) -> Report:
        """This rank's report, with the results of all ranks."""
        return Report(lambda _: job, self._launches, self._selection, self._reference, self.inputs)

    def table(self, view: str) -> Table:
        summary = self.job.summary
        match check_view(view):
            case "launch":
                return self._launches(self.job, self._selection)
            case "step":
                return views.step_view(step_rows(summary.processes, self._reference, self.job.gap), summary.ledger)
            case "rank":
                return views.rank_view(summary)
            case "category":
                return views.category_view(judged_rows(summary.ledger), idle_time_ns(summary.processes))
            case "bench" if self.summary["bench"]:
                return views.from_records(self.summary["bench"]["results"])
            case "bench":
                raise TorchflopsError("the bench view needs a trace that `torchflops bench` wrote")
        return views.LEDGER_VIEWS[view](summary.ledger)

    @cached_property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers: a partial recording, missing kernels, missing ranks."""
        by_note: dict[str, list[int]] = {}
        for process in (processes := self.job.summary.processes):
            for note in process.notes:
                by_note.setdefault(note, []).append(process.metadata.rank or 0)
        return self.job.notes + [
            note if len(processes) == 1 else f"Rank {number_ranges(sorted(ranks))}: {note}"
            for note, ranks in by_note.items()
        ]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The default report as plain data, as `--format json` prints it."""
        return overview(self.job.summary, self.notes, self._reference, self.job.gap)

    @property
    def findings(self) -> list[dict[str, Any]]:
        """What to change, with the largest estimated saving first."""
        return list(self.summary["findings"])

    def plot(self, kind: str = "roofline", path: StrPath | None = None) -> Figure:
        """A matplotlib figure: `roofline`, `sizes`, `units`, `threads` or `time`. Also saved if `path` is given."""
        from torchflops.analysis.render.plots import draw, save

        figure = draw(self, kind)
        if path is not None:
            save(figure, checked_output(path, overwrite=True, inputs=self.inputs))
        return figure

    def to_html(self, path: StrPath | None = None) -> str:
        """One self-contained page; also saved if `path` is given."""
        from torchflops.analysis.render.page import render_page

        page = render_page(self)
        if path is not None:
            write_text(checked_output(path, overwrite=True, inputs=self.inputs), [page])
        return page

    def __repr__(self) -> str:
        from torchflops.analysis.render.layout import report_blocks
        from torchflops.analysis.render.text import as_text

        return as_text(report_blocks(self.summary))

    def _repr_html_(self) -> str:
        from torchflops.analysis.render.page import render_fragment

        return render_fragment(self)
