"""Pictures of a report. A marker or a label always says the same as the colour."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator, NullLocator

from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.metrics.gap import AT_PEAK
from torchflops.analysis.metrics.ledger import judged_rows, summed, tflops
from torchflops.analysis.render.palette import BLUE, GREEN, GREY, OF_PRECISION, ORANGE
from torchflops.analysis.reports.formatting import flop_rate, percent, rate_unit, significant, time
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.views.bench import bench_results
from torchflops.columns import Array
from torchflops.errors import TorchflopsError, printable
from torchflops.files import atomic
from torchflops.names import PLOTS, PRECISIONS, UNIT_TITLES

_MARKERS = dict(zip(PRECISIONS, "Ds^voP*X", strict=True))
_VISIBLE = 0.005  # of the time
_DASHES: Any = {"linewidth": 1, "linestyle": "--", "zorder": 1}
SETTINGS: Any = {
    "text.parse_math": False,  # a name with dollar signs is text
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "torchflops",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
}


class NothingToPlotError(TorchflopsError):
    """The trace lacks what this picture shows."""


class Picture(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain figure only once pyplot has been used."""
        render(self, png := io.BytesIO(), "png")
        return png.getvalue()


def draw(results: Results, kind: str) -> Figure:
    if kind not in PLOTS:
        raise TorchflopsError(f"unknown plot {kind!r}; choose from {', '.join(PLOTS)}")
    with matplotlib.rc_context(SETTINGS):
        figure = Picture(figsize=(8, 4.2), dpi=130)
        axes = figure.add_axes(
            (0.11, 0.12, 0.62, 0.79) if kind in ("roofline", "sizes", "threads") else (0.27, 0.12, 0.69, 0.79)
        )
        subject = _DRAWERS[kind](results, axes)
        devices = printable(", ".join(device["name"] for device in results.summary["devices"]))
        axes.set_title(
            f"{subject}: {devices if len(devices) < 50 else devices[:49] + '…'}", loc="left", fontweight="bold"
        )
    return figure


def render(figure: Figure, file: IO[Any] | Path, extension: str) -> None:
    with matplotlib.rc_context(SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in another script shows as boxes in a PNG
        figure.savefig(file, format=extension, metadata={"Date": None} if extension == "svg" else None)


def save(figure: Figure, path: Path) -> None:
    if (extension := path.suffix.lower()[1:]) not in ("png", "svg"):
        raise TorchflopsError(f"cannot write {path}: a plot is .png or .svg")
    with atomic(path) as temporary:
        render(figure, temporary, extension)


def _name(unit: str, precision: str) -> str:
    return f"{precision} {UNIT_TITLES.get(unit, unit)}"


def _series(table: Ledger) -> dict[tuple[Any, ...], Ledger]:
    """By unit, precision and peak, the highest peak first."""
    keys = list(zip(table.unit.tolist(), table.precision.tolist(), table.peak.tolist(), strict=True))
    ordered = sorted(set(keys), key=lambda key: (-(key[2] or 0), key[:2]))
    return {key: table[np.array([each == key for each in keys])] for key in ordered}


def _points(axes: Axes, key: tuple[Any, ...], x: Any, y: Any, joined: bool = False) -> str:
    unit, precision, peak = key
    colour, marker = OF_PRECISION.get(precision, GREY), _MARKERS.get(precision, ".")
    label = _name(unit, precision) + (f" (peak {significant(peak) if peak >= 1 else flop_rate(peak)})" if peak else "")
    fill = colour if unit == "tensor_core" else "white"
    axes.plot(
        x,
        y,
        marker=marker,
        linestyle="-" if joined else "",
        linewidth=1.2,
        color=colour,
        markerfacecolor=fill,
        markersize=5.5,
        label=label,
    )
    return colour


def _log_ticks(decades: float) -> Locator:
    """Powers of ten alone would leave a short axis with no number on it."""
    return MaxNLocator(6) if decades < 0.8 else LogLocator(subs=(1, 2, 5) if decades < 3 else (1,))


def _finish(axes: Axes, x: str, log: bool = True) -> None:
    if log:
        axes.set(xscale="log", yscale="log")
    unit, factor = rate_unit(axes.dataLim.ymax)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value * factor:,.10g}"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())
        if log:
            axis.set_major_locator(_log_ticks(np.ptp(np.log10(axis.get_view_interval()))))
    axes.set(xlabel=x, ylabel=unit)
    axes.grid()
    axes.legend(loc="upper left", bbox_to_anchor=(1.0, 1.0), frameon=False, fontsize=8, handletextpad=0.4)


def _roofline(results: Results, axes: Axes) -> str:
    ledger = judged_rows(results.ledger)
    keys = ("unit", "precision", "peak", "op", "shape", "kernel")
    table = summed(ledger[(ledger.math_ns > 0) & (ledger.bytes > 0)], *keys)
    moving = summed(ledger[(ledger.call_ns == 0) & (ledger.streamed_ns > 0)], "op", "shape")
    if not (len(table) or len(moving)):
        raise NothingToPlotError("a roofline needs operators with known FLOPs and bytes, and this trace has none")
    hardware = ledger.device.at(0).hardware if len(ledger.device.distinct().values) == 1 else None
    bandwidth = hardware and hardware.bandwidth_gbs
    ridges = [1000 * peak / bandwidth for peak in table.peak.values if peak and bandwidth]
    marks = [*(table.flops.astype(float) / table.bytes), *ridges] or [4.0]
    x = np.geomspace(min(marks) / (16 if len(moving) else 4), max(marks) * 4, 200)
    for key, rows in _series(table).items():
        colour = _points(axes, key, rows.flops.astype(float) / rows.bytes, tflops(rows))
        if key[2]:
            axes.plot(x, np.minimum(key[2], x * (bandwidth or np.inf) / 1000), color=colour, **_DASHES)
    if len(moving) and bandwidth:
        _under_the_slope(axes, moving, x[0], bandwidth, ledger.duration_ns.sum())
    _finish(axes, "FLOP per byte moved" + (f"; the slope is {bandwidth:,.0f} GB/s" if bandwidth else ""))
    return "Roofline"


def _under_the_slope(axes: Axes, table: Ledger, start: float, bandwidth: float, whole_ns: int) -> None:
    """Kernels without dense FLOPs have no intensity. In their band, only the distance from the slope counts."""
    band, table = np.array([start, 3 * start]), table[np.argsort(-table.duration_ns)]
    table = table[table.duration_ns > _VISIBLE * whole_ns]
    x = np.geomspace(band[0], band[1], len(table) + 2)[1:-1]
    axes.axvspan(*band, color="#F2F2F2", zorder=0)
    axes.plot(band, band * bandwidth / 1000, color=GREY, **_DASHES)
    axes.scatter(
        x,
        x * table.bytes / table.bytes_ns / 1000,
        8 + 600 * table.duration_ns / whole_ns,
        color=GREY,
        alpha=0.7,
        label="no dense FLOPs, over 0.5% of\nthe time: below the slope by\ntheir share of bandwidth",
    )


def _sides_of_squares(table: Ledger) -> Array:
    return table.gemm.map(lambda gemm: gemm and (gemm.flops / 2) ** (1 / 3)).array(float)


def _sizes(results: Results, axes: Axes) -> str:
    ledger = results.ledger
    table = summed(ledger[(ledger.math_ns > 0) & ledger.gemm.test(bool)], "unit", "precision", "peak", "gemm")
    if not len(table):
        raise NothingToPlotError("throughput against size needs GEMMs with recorded shapes, and this trace has none")
    square = table.gemm.test(lambda gemm: gemm and gemm.m == gemm.n == gemm.k and gemm.batch == 1).all()
    for key, rows in _series(table[np.argsort(sizes := _sides_of_squares(table))]).items():
        colour = _points(axes, key, _sides_of_squares(rows), tflops(rows), joined=bool(square))
        if key[2]:
            axes.axhline(key[2], color=colour, **_DASHES)
    _finish(
        axes,
        "n of an n x n x n product"
        + ("" if square else " with the same FLOPs")
        + "; dashes are peaks" * any(table.peak.values),
    )
    low, high = np.log2(sizes.min()), np.log2(sizes.max())
    axes.set_xticks(2.0 ** np.arange(np.floor(low + 1e-6), np.ceil(high - 1e-6) + 1, 1 + (high - low) // 9))
    return "Throughput against size"


def _threads(results: Results, axes: Axes) -> str:
    rows = [row for row in bench_results(results) if row.get("speedup")]
    if not rows:
        raise NothingToPlotError("thread scaling needs a trace from `torchflops bench --threads 1,2,...`")
    rows = [row for row in rows if all(row[name] == rows[0][name] for name in ("cache", "mode", "layout"))]
    threads = sorted({row["threads"] for row in rows})
    for precision in dict.fromkeys(row["precision"] for row in rows):
        own = [row for row in rows if row["precision"] == precision]
        largest = max(row["flops"] for row in own)
        rates = {
            row["threads"]: row["tflops"]
            for row in sorted(own, key=lambda row: row["threads"])
            if row["flops"] == largest
        }
        colour = _points(axes, ("cpu", precision, None), list(rates), list(rates.values()), joined=True)
        axes.plot(
            threads, np.array(threads) * rates[min(rates)] / min(rates), color=colour, linewidth=1, linestyle="--"
        )
    _finish(axes, "threads, on each precision's largest GEMM; dashes are perfect scaling", log=False)
    axes.set(xticks=threads, ylim=(0, None))
    return f"Thread scaling, {rows[0]['mode']}, {rows[0]['cache']} cache"


def _bars(
    axes: Axes, names: list[str], lengths: list[float], ends: list[float], texts: list[str], colours: list[str]
) -> Any:
    bars = axes.barh(range(len(names)), lengths, 0.68, color=colours)
    for row, (end, text) in enumerate(zip(ends, texts, strict=True)):
        axes.annotate(text, (max(end, 0), row), (4, 0), textcoords="offset points", va="center")
    axes.set(
        yticks=range(len(names)),
        yticklabels=names,
        ylim=(max(len(names), 5) - 0.5, -0.5),
        xlim=(min(0, *lengths), 1.3 * max(ends) or 1),
    )
    axes.tick_params(axis="y", length=0)
    return bars


def _units(results: Results, axes: Axes) -> str:
    rows = [row for row in results.summary["precision"] if row["tflops"] or row["flops"] is None]
    if not any(row["tflops"] for row in rows):
        raise NothingToPlotError("this trace has no counted arithmetic to compare units by")
    unit, factor = rate_unit(max(row["tflops"] or 0 for row in rows))
    rates, peaks = ([factor * (row[name] or 0) for row in rows] for name in ("tflops", "peak_tflops"))
    axes.barh(range(len(rows)), peaks, 0.68, fill=False, edgecolor=GREY, linewidth=0.8, linestyle="--")
    _bars(
        axes,
        [_name(row["unit"], row["precision"]) for row in rows],
        rates,
        list(map(max, peaks, rates)),
        [
            (significant(factor * row["tflops"]) if row["tflops"] else "no FLOP count")
            + (f" ({row['peak_pct']:.0f}% of peak)" if row["peak_pct"] else "")
            for row in rows
        ],
        [BLUE if row["unit"] == "tensor_core" else ORANGE for row in rows],
    )
    axes.set_xlabel(unit + "; outlines are dense peaks" * any(peaks))
    return "Throughput by unit"


def _time(results: Results, axes: Axes) -> str:
    summary = results.summary
    if any(part["gap"] == AT_PEAK for part in summary["gap"]):
        parts = [(each["gap"], each["time_us"], each["time_pct"]) for each in summary["gap"]]
    else:
        parts = [
            (each["category"], each["busy_us"], each["time_pct"]) for each in summary["categories"] if each["time_pct"]
        ]
    if not parts:
        raise NothingToPlotError("nothing ran in this trace")
    parts.sort(key=lambda part: (part[0] != AT_PEAK, -part[1]))
    shares = [share for *_, share in parts]
    colours = [{AT_PEAK: GREEN, "idle": GREY}.get(name, BLUE) for name, *_ in parts]
    _bars(
        axes,
        [name for name, *_ in parts],
        shares,
        shares,
        [f"{percent(share)}, {time(us)}" for _, us, share in parts],
        colours,
    )
    axes.set_xlabel("% of the time")
    return "Where the time went"


_DRAWERS: dict[str, Callable[[Results, Axes], str]] = dict(
    zip(PLOTS, (_roofline, _sizes, _units, _threads, _time), strict=True)
)
