"""What ran: by operator, shape, kernel and category."""

from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.metrics.digest import idle_time_ns
from torchflops.analysis.metrics.ledger import judged_rows, tflops
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.grouping import by_call, grouped
from torchflops.analysis.reports.views.sheet import Columns, Sheet, Split, View
from torchflops.columns import Column


def _with_helpers(table: Ledger) -> Columns:
    return {f.CALLS: table.calls, f.TFLOPS_WITH_HELPERS: tflops(table, over=table.call_ns)}


OP_VIEW = View(
    "op",
    "Owning operator, or else the innermost",
    lambda subject: grouped(subject.ledger, f.OP, extra=_with_helpers),
    [
        f.OP,
        f.CALLS,
        f.FLOPS,
        f.DURATION,
        f.TIME_PCT,
        f.TFLOPS,
        f.TFLOPS_WITH_HELPERS,
        f.PEAK_PCT,
        f.GBS,
        f.BANDWIDTH_PCT,
    ],
    "Operators",
    split=Split([f.OP]),
)


def _by_shape(subject: Subject) -> Sheet:
    def extra(table: Ledger) -> Columns:
        def sizes(name: str) -> Column:
            return table.gemm.map(lambda gemm: gemm and getattr(gemm, name))

        return _with_helpers(table) | {size: sizes(size.name) for size in (f.BATCH, f.M, f.N, f.K)}

    return grouped(by_call(subject.ledger), f.SHAPE, f.OP, f.DTYPE, f.UNIT, f.PRECISION, also_by=("gemm",), extra=extra)


SHAPE_VIEW = View(
    "shape",
    "Operator, shape and precision",
    _by_shape,
    [
        f.OP,
        f.SHAPE,
        f.PRECISION,
        f.UNIT,
        f.CALLS,
        f.DURATION,
        f.TFLOPS,
        f.TFLOPS_WITH_HELPERS,
        f.PEAK_PCT,
        f.GBS,
        f.BANDWIDTH_PCT,
    ],
    "Shapes",
    split=Split([f.SHAPE, f.OP, f.DTYPE, f.UNIT, f.PRECISION], lambda ledger, _: by_call(ledger)),
)

KERNEL_VIEW = View(
    "kernel",
    "Kernel name",
    lambda subject: grouped(subject.ledger, f.KERNEL, f.UNIT, f.PRECISION),
    [f.KERNEL, f.UNIT, f.PRECISION, f.LAUNCHES, f.DURATION, f.TIME_PCT, f.TFLOPS, f.PEAK_PCT, f.GBS, f.BANDWIDTH_PCT],
    "Kernels",
    split=Split([f.KERNEL]),
)


def _by_category(subject: Subject) -> Sheet:
    """Busy time adds up with idle time to the whole."""
    sheet = grouped(judged_rows(subject.ledger), f.CATEGORY, extra=lambda table: {f.BUSY: table.busy_ns / 1000})
    rows = sheet.rows()
    if (idle_ns := idle_time_ns(subject.job.digest.processes)) is not None:
        rows.append(
            {"category": "idle", "flops": 0, "flops_basis": "exact", "duration_us": 0.0, "busy_us": idle_ns / 1000}
        )
    whole = sum(each["busy_us"] for each in rows)
    rows = [each | {"time_pct": 100 * each["busy_us"] / whole if whole else None} for each in rows]
    return Sheet.of_rows(rows, list(sheet.columns), [f.CATEGORY, f.FLOPS, f.DURATION])


CATEGORY_VIEW = View(
    "category",
    "Kind of work, and idle time",
    _by_category,
    [f.CATEGORY, f.LAUNCHES, f.BUSY, f.TIME_PCT, f.FLOPS, f.TFLOPS, f.PEAK_PCT, f.BYTES, f.GBS, f.BANDWIDTH_PCT],
    "Time by category",
    split=Split([f.CATEGORY]),
)
