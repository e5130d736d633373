"""The tables of `bench`. Each says how it was timed."""

from collections.abc import Iterator

from torchflops.analysis.render.layout import Block, Data, Line, grid

_EXPERIMENTS = {
    "gemm": "GEMMs",
    "ceiling": "Ceiling search",
    "fma": "Pure FMA on the CUDA cores",
    "bandwidth": "Memory bandwidth (bytes read and written)",
    "split": "Each rank's part of the split GEMM",
}
_DEFAULTS = {"batch": 1, "layout": "nn", "alpha": 1, "beta": 0, "rank": 0, "fast_accumulation": False}


def bench_blocks(summary: Data) -> Iterator[Block]:
    bench = summary["bench"]
    timed = [row for row in bench["results"] if not row["skipped"] and not row["wrong"]]
    tables: dict[tuple[str, str, str, str, bool], list[Data]] = {}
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
        yield grid(rows, _columns(rows, experiment, transfers), median_us="median", to_device_us="to GPU")
    yield from _comparisons(summary)
    for row in bench["results"]:
        if row["wrong"]:
            off = f"off by {row['rel_error']:.1e}" if row["rel_error"] else "not a number"
            yield Line(f"{_case(row)}: the result is {off}, so it gets no throughput", "WRONG", "warning")
    skipped: dict[tuple[str, str], list[Data]] = {}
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


def _columns(rows: list[Data], experiment: str, transfers: bool) -> str:
    varied = [name for name, default in _DEFAULTS.items() if any(row[name] != default for row in rows)]
    shape = (
        " ".join(["precision unit m n k", *varied, "threads"])
        if experiment not in ("fma", "bandwidth")
        else "precision"
    )
    if transfers:
        return f"{shape} transfer tflops end_to_end_tflops median_us to_device_us to_host_us"
    if experiment == "bandwidth":
        return "gbs median_us spread_pct"
    throttled = " throttle" * any(row.get("throttle") not in (None, "none") for row in rows)
    return (
        f"{shape} tflops peak_pct speedup efficiency_pct median_us best_us spread_pct gbs rel_error sm_clock_mhz "
        f"power_w{throttled}"
    )


def _case(row: Data) -> str:
    return f"{row['precision']} {row['m']}x{row['n']}x{row['k']} on {row['device']}"


def _comparisons(summary: Data) -> Iterator[Block]:
    bench = summary["bench"]
    if all(row["experiment"] == "gemm" for row in bench["results"]) and (
        rows := [each for each in summary["precision"] if each["flops"]]
    ):
        yield Line("All measured repeats, by unit and precision", style="heading")
        columns = "unit precision tflops peak_tflops peak_pct speedup flops_pct time_pct"
        yield grid(rows, columns, speedup="vs fp32" if rows[-1]["unit"] == "cpu" else "vs CUDA-core fp32")
    if bench["split"]:
        yield Line(
            "One GEMM split over the ranks: wall time of the products and the gathering of the result", style="heading"
        )
        yield grid(bench["split"], "precision m n k ranks tflops communication_pct scaling_efficiency_pct")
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
