"""The page of a trace or a job."""

from collections.abc import Iterator

from torchflops.analysis.metrics.gap import AT_PEAK
from torchflops.analysis.render import layout
from torchflops.analysis.render.blocks import Block, Grid, Line, grid
from torchflops.analysis.render.page.document import Card, Panel, Section, document
from torchflops.analysis.render.page.linked import Linked
from torchflops.analysis.render.page.panels import series, table_section, tables_of, title_of
from torchflops.analysis.render.palette import BLUE, GREEN, GREY, OF_PRECISION, ORANGE, VERMILION
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.views.catalogue import VIEWS
from torchflops.analysis.reports.views.sheet import Row
from torchflops.errors import printable

_LINKED = ("line", "class", "shape", "op", "kernel", "label", "phase", "precision")
_CHOOSING = "Choose a finding, a bar, a point or a row, and the other panels narrow to it."


def report_page(results: Results) -> str:
    title = title_of(results)
    blocks, is_bench = layout.report_blocks(results, with_findings=False), results.summary["bench"]
    opening = Section("answer", "Summary", blocks=_without_tables(blocks) if is_bench else blocks)
    if not len(results.ledger):
        return document(title, results.notes, [opening])
    linked = Linked(results)
    sections = [opening, *(tables_of(blocks, "bench") if is_bench else ()), *_linked_sections(results, linked)]
    return document(title, results.notes, [*sections, *_fixed_sections(results)], linked.data())


def _without_tables(blocks: list[Block]) -> list[Block]:
    followed = zip(blocks, [*blocks[1:], None], strict=True)
    return [block for block, after in followed if isinstance(block, Line) and not isinstance(after, Grid)]


def _sums(results: Results, *apart: str) -> str:
    over = layout.summed_over(results, apart)
    return f" Amounts are sums over {over}." * bool(over)


def _linked_sections(results: Results, linked: Linked) -> Iterator[Section]:
    ledger, sums = results.ledger, _sums(results)
    has = {
        "label": ledger.labels.test(bool).any(),
        "phase": ledger.phase.isin("backward", "optimizer").any(),
        **{name: not layout.unrecorded_places(results, VIEWS[name]) for name in ("module", "class", "line")},
    }
    tables = {name: linked.table(VIEWS[name]) for name in ("category", *_LINKED) if has.get(name, True)}

    def section(name: str) -> Section:
        view = VIEWS[name]
        return Section(
            name, view.title or name, f"A row for each: {_lowered(view.meaning)}.{sums}", panels=[tables[name]]
        )

    about = "Savings are estimates, and overlap." + " In a job, each is one GPU's." * bool(results.summary["job"])
    cards = list(_cards(results, linked, bool(has["module"])))
    yield Section("findings", "What to change", about if cards else "Nothing stands out.", cards=cards)
    figures = [linked.categories(), *linked.scatters(), *_threads(results)]
    yield Section("category", "Time and rates", _CHOOSING + sums, figures=figures, panels=[tables["category"]])
    if has["module"]:
        bound = (
            "A bar is the time of a module and all inside it. Its bound is the least that this work could take, at the "
            "peak or at the memory's bandwidth."
        )
        yield Section("module", "Modules", bound + sums, panels=[linked.tree()])
    yield from (section(name) for name in _LINKED if name in tables)
    if gap := linked.gap_table():
        about = f"For each shape with a peak, the parts of its time.{sums}"
        yield Section(
            "gap", "Distance from peak", about, figures=list(_whole_gap(results)), panels=[gap], short_title="Gap"
        )


def _lowered(text: str) -> str:
    return text[0].lower() + text[1:]


def _cards(results: Results, linked: Linked, has_modules: bool) -> Iterator[Card]:
    lines = linked.rows_of_lines()
    for index, (each, rows) in enumerate(zip(results.summary["findings"], results.blamed_rows, strict=True)):
        choices: list[tuple[str, object, str]] = [("finding", index, "Show this work")] * bool(rows.any())
        choices += [("module", printable(name), printable(name)) for name in each["modules"] if has_modules]
        choices += [("line", lines.get(line), printable(line)) for line in each["lines"]]
        yield Card(each["title"], layout.saving_text(each), each["evidence"], each["change"], choices)


def _whole_gap(results: Results) -> Iterator[Panel]:
    parts = sorted(results.summary["gap"], key=lambda each: (each["gap"] != AT_PEAK, -each["time_us"]))
    about = "What its arithmetic would take at the peak, and what the rest went on. No choice narrows this."
    times = "time", BLUE, [each["time_us"] for each in parts]
    yield series("The whole run.", about, [each["gap"] for each in parts], "time", times, across=True)


def _threads(results: Results) -> Iterator[Panel]:
    rows = [row for row in (results.summary["bench"] or {"results": []})["results"] if row.get("speedup")]
    if rows:
        threads = sorted({row["threads"] for row in rows})
        best = {(row["precision"], row["threads"]): row["tflops"] for row in sorted(rows, key=lambda row: row["flops"])}
        lines = [
            (precision, OF_PRECISION.get(precision, GREY), [best.get((precision, each)) for each in threads])
            for precision in dict.fromkeys(row["precision"] for row in rows)
        ]
        about = "The rate of each precision's largest product."
        yield series("Thread scaling.", about, threads, "flopRate", *lines, lines=True, axis="threads")


def _fixed_sections(results: Results) -> Iterator[Section]:
    for name, pictures in ("step", _steps), ("rank", _ranks), ("collective", None), ("counters", None):
        rows = (view := VIEWS[name]).build(results).rows()
        if any(row.get(view.shown[0].name) is not None for row in rows) and (name != "rank" or len(rows) > 1):
            sums = (
                _sums(results, name)
                if name != "step"
                else " FLOPs are summed over all devices." * (len(results.job.digest.processes) > 1)
            )
            about = f"A row for each: {_lowered(view.meaning)}. No choice narrows this.{sums}"
            figures = list(pictures(rows)) if pictures else []
            yield table_section(name, view.title or name, about, grid(rows, view.shown), figures)


def _column(rows: list[Row], name: str) -> list[float | None]:
    return [row.get(name) for row in rows]


def _steps(rows: list[Row]) -> Iterator[Panel]:
    rows = [row for row in rows if row["step"] is not None]
    labels = [
        f"{row['step']}" + f" {row['stage']}" * (row["stage"] != rows[0]["stage"] and bool(row["stage"]))
        for row in rows
    ]
    parts = ("busy", BLUE, _column(rows, "busy_us")), ("idle", GREY, _column(rows, "idle_us"))
    about = "For the mean device, and without the profiler where that time is known."
    yield series("Time by step.", about, labels, "time", *parts, stacked=True, axis="step")
    has_mfu = any(_column(rows, "mfu_pct"))
    name, title, form = ("mfu_pct", "MFU", "percent") if has_mfu else ("model_tflops", "Rate", "flopRate")
    if any(_column(rows, name)):
        own = [row[name] if row["unprofiled_step_us"] else None for row in rows]
        profiled = [
            row[name] and row[name] * (row["unprofiled_step_us"] or row["step_us"]) / row["step_us"] for row in rows
        ]
        lines = [("without the profiler", GREEN, own)] * any(own) + [("under the profiler", GREY, profiled)]
        about = "The model's FLOPs over the step's time" + ", against the reference peak" * has_mfu + "."
        about += " Without the profiler, steps that do the same work share one time." * any(own)
        yield series(f"{title} by step.", about, labels, form, *lines, lines=True, axis="step")


def _ranks(rows: list[Row]) -> Iterator[Panel]:
    labels = _column(rows, "rank")
    parts = (
        ("compute", BLUE, _column(rows, "compute_us")),
        ("exposed communication", ORANGE, _column(rows, "exposed_communication_us")),
    )
    yield series(
        "Busy time by rank.",
        "Communication counts where compute does not hide it.",
        labels,
        "time",
        *parts,
        stacked=True,
        axis="rank",
    )
    if any(waits := _column(rows, "wait_us")):
        about = "Time in collectives before the last rank arrived. The others wait for the lowest bar."
        yield series("Waiting by rank.", about, labels, "time", ("waiting", VERMILION, waits), axis="rank")
