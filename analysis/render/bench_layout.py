"""The tables of `bench`. Each says how it was timed."""

from collections.abc import Iterator

from torchflops.analysis.render.blocks import Block, Line, grid
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.records import BenchRecord
from torchflops.analysis.reports.views import bench as b
from torchflops.analysis.reports.views.sheet import Row

_EXPERIMENTS = {
    "gemm": "GEMMs",
    "ceiling": "Ceiling search",
    "fma": "Pure FMA on the CUDA cores",
    "bandwidth": "Memory bandwidth (bytes read and written)",
    "split": "Each rank's part of the split GEMM",
}
_DEFAULTS = {f.BATCH: 1, b.LAYOUT: "nn", b.ALPHA: 1, b.BETA: 0, f.RANK: 0, b.FAST_ACCUMULATION: False}
_SPLIT = [
    *(f.PRECISION, f.M, f.N, f.K),
    Field("ranks", f.INTEGER, "ranks", "Processes that shared the product"),
    f.TFLOPS,
    Field("communication_pct", f.PERCENT, "communication", "The share of the wall time outside the products"),
    Field("scaling_efficiency_pct", f.PERCENT, "scaling efficiency", "The rate a rank, over that of one rank alone"),
]


def bench_blocks(bench: BenchRecord, by_precision: list[Row]) -> Iterator[Block]:
    timed = [row for row in bench["results"] if not row["skipped"] and not row["wrong"]]
    tables: dict[tuple[str, str, str, str, bool], list[Row]] = {}
    for row in timed:
        tables.setdefault(
            (row["experiment"], row["device"], row["cache"], row["mode"], bool(row["transfer"])), []
        ).append(row)
    for (experiment, device, cache, mode, transfers), rows in tables.items():
        if experiment == "ceiling":
            rows = [
                row
                for row in rows
                if row is max((r for r in rows if r["precision"] == row["precision"]), key=lambda r: r["tflops"] or 0)
            ]
        timer = "operator wall time" if device == "cpu" else "kernel durations"
        yield Line(
            f"{_EXPERIMENTS.get(experiment, experiment)} on {device}: median of {timer}, {mode}, {cache} cache",
            style="heading",
        )
        yield grid(rows, _columns(rows, experiment, transfers))
    yield from _comparisons(bench, by_precision)
    for row in bench["results"]:
        if row["wrong"]:
            off = f"off by {row['rel_error']:.1e}" if row["rel_error"] else "not a number"
            yield Line(f"{_case(row)}: the result is {off}, so it gets no throughput", "WRONG", "warning")
    skipped: dict[tuple[str, str], list[Row]] = {}
    for row in bench["results"]:
        if row["skipped"]:
            skipped.setdefault((row["device"], row["skipped"]), []).append(row)
    for (device, reason), rows in skipped.items():
        what = (
            _case(rows[0])
            if len(rows) == 1
            else f"{', '.join(dict.fromkeys(row['precision'] for row in rows))} on {device} ({len(rows)} cases)"
        )
        yield Line(f"{what}: {reason}", "Skipped")


def _columns(rows: list[Row], experiment: str, transfers: bool) -> list[Field]:
    varied = [field for field, default in _DEFAULTS.items() if any(row[field.name] != default for row in rows)]
    case = [f.PRECISION] + [f.UNIT, f.M, f.N, f.K, *varied, b.THREADS] * (experiment not in ("fma", "bandwidth"))
    if transfers:
        return [*case, b.TRANSFER, f.TFLOPS, b.END_TO_END, b.MEDIAN, b.TO_DEVICE, b.TO_HOST]
    if experiment == "bandwidth":
        return [f.GBS, b.MEDIAN, b.SPREAD]
    over_fp32 = b.OVER_FP32.headed("vs fp32" if rows[0]["device"] == "cpu" else "vs CUDA-core fp32")
    rates = [f.TFLOPS, f.PEAK_PCT, over_fp32, b.SPEEDUP, b.EFFICIENCY]
    throttled = [b.THROTTLE] * any(row.get("throttle") not in (None, "none") for row in rows)
    return [*case, *rates, b.MEDIAN, b.BEST, b.SPREAD, f.GBS, b.REL_ERROR, b.CLOCK, b.POWER, *throttled]


def _case(row: Row) -> str:
    return f"{row['precision']} {row['m']}x{row['n']}x{row['k']} on {row['device']}"


def _comparisons(bench: BenchRecord, by_precision: list[Row]) -> Iterator[Block]:
    if all(row["experiment"] == "gemm" for row in bench["results"]) and (
        rows := [each for each in by_precision if each["flops"]]
    ):
        yield Line("All measured repeats, by unit and precision; the largest sizes weigh most", style="heading")
        yield grid(rows, [f.UNIT, f.PRECISION, f.TFLOPS, f.PEAK_TFLOPS, f.PEAK_PCT, f.FLOPS_PCT, f.TIME_PCT])
    if bench["split"]:
        yield Line(
            "One GEMM split over the ranks: wall time of the products and the gathering of the result", style="heading"
        )
        yield grid(bench["split"], _SPLIT)
    for each in bench["crossovers"]:
        counting = f"with {each['transfer']} copies" if each["transfer"] else "kernel time only"
        where = (
            "at every size"
            if each["at_every_size"]
            else f"from {each['gpu_faster_from']}"
            if each["gpu_faster_from"]
            else "at no size"
        )
        yield Line(f"{each['precision']}: the GPU is faster {where} ({counting})", "Overtakes")
    if bench["blas"]:
        yield Line(bench["blas"], "BLAS")
    for device, sizes in bench["largest_square"].items():
        yield Line(
            f"largest square GEMM on {device}: " + ", ".join(f"{name} {n:,}" for name, n in sizes.items()), "Fits"
        )
