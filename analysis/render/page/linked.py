"""The ledger as a page carries it, and the panels that sum it anew for each choice of the reader's."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchflops.analysis.join.tables import PHASES, Ledger
from torchflops.analysis.metrics.digest import idle_time_ns
from torchflops.analysis.metrics.ledger import above_peak_by_a_bound, judged_rows, summed, tflops
from torchflops.analysis.render import palette
from torchflops.analysis.render.page.document import Panel
from torchflops.analysis.render.page.panels import absent, heading_of, names_column
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.formatting import rate_unit
from torchflops.analysis.reports.places import module_names
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.views import gap
from torchflops.analysis.reports.views.grouping import by_call, column_of
from torchflops.analysis.reports.views.sheet import Tree, View
from torchflops.columns import NONE, Array, Coded, Groups, apply
from torchflops.errors import printable
from torchflops.names import PRECISIONS, UNIT_TITLES

_AMOUNTS = (
    *("launches", "calls", "flops", "bytes", "duration_ns", "busy_ns", "math_ns", "call_ns", "rated_ns", "ideal_ns"),
    *("unknown_ns", "bounded_ns", "bytes_ns", "streamed_ns", "streaming_ns"),
)
_FORMATS = {f.TIME: "time", f.WORK: "work", f.SIZE: "size", f.PERCENT: "percent", f.TALLY: "tally"}
_MARKERS = dict(
    zip(PRECISIONS, ("rectRot", "rect", "triangle", "rectRounded", "circle", "star", "cross", "crossRot"), strict=True)
)
_ONLY_IN_FULL = (f.PEAK_TFLOPS.name, "speedup")
_OF_WALL = Field("busy_pct", f.PERCENT, "of time", "Busy time over all time, idle time included")
_NO_ARITHMETIC, _NOT_KNOWN = "no dense arithmetic", "not known"


class Linked:
    def __init__(self, results: Results) -> None:
        self._results, self._ledger = results, results.ledger
        self._groupings: dict[str, Panel] = {}
        self._groups: dict[str, tuple[Groups, dict[Field, Coded[Any]]]] = {}
        self._amounts = _amounts(self._ledger)
        self._unit, self._factor = rate_unit(float(np.nanmax(tflops(summed(self._ledger, "precision")), initial=0)))

    def data(self) -> Panel:
        """Once all panels have been made."""
        ledger, located = self._ledger, zip(self._results.summary["findings"], self._results.blamed_rows, strict=True)
        return {
            "amounts": {name: _compact(values, ledger.duration_ns, name) for name, values in self._amounts.items()},
            "groupings": self._groupings,
            "wall": float(judged_rows(ledger).busy_ns.sum()) + (idle_time_ns(self._results.job.digest.processes) or 0),
            "findings": [
                {"title": printable(each["title"]), "rows": rows.any() and _digits(rows)} for each, rows in located
            ],
        }

    def table(self, view: View) -> Panel:
        assert view.split
        named = [*view.split.keys, *(each for each in view.shown if each.quantity.type is str)]
        keys = self._keys(view.split.prepared(self._ledger, Tree()), named)
        if view.name == "precision" and len(self._ledger.device.distinct().values) > 1:
            keys[f.DEVICE] = self._ledger.device.map(lambda device: device.name)
        rows = self._ledger.on_gpu | ~self._ledger.on_gpu.any() if view.name == "category" else None
        measures = [each for each in view.shown if each not in keys and each.name not in _ONLY_IN_FULL]
        if view.name == "category":
            measures[measures.index(f.TIME_PCT)] = _OF_WALL
        if view.name == "shape" and self._is_filled(f.BANDWIDTH_PCT):  # there is no room for both
            measures.remove(f.GBS)
        first = sorted(keys, key=lambda key: view.shown.index(key) if key in view.shown else len(view.shown))
        return self._table(view.name, view.title, {key: keys[key] for key in first}, measures, rows) | {
            "choice": view.name
        }

    def gap_table(self) -> Panel | None:
        """Of the shapes whose arithmetic all has a peak."""
        ledger = self._ledger
        keys = self._keys(by_call(ledger), gap.KEYS)
        groups = Groups.of(*(column.distinct() for column in keys.values()))
        sums = Ledger(
            **{name: groups.sum(ledger.columns[name]) for name in ("rated_ns", "math_ns", "bounded_ns", "ideal_ns")}
        )
        rows = gap.has_a_gap(sums)[groups.ids] & (ledger.call_ns > 0)
        self._amounts |= {field.name.replace("_us", "_ns"): time for field, time in gap.parts(ledger).items()}
        measures = [each for each in gap.GAP_VIEW.shown if each not in keys]
        return self._table("gap", gap.GAP_VIEW.title, keys, measures, rows) if rows.any() else None

    def tree(self) -> Panel:
        paths, folded = module_names(self._ledger).distinct(), module_names(self._ledger, fold=True)
        groups = Groups.of(paths)
        self._groupings["module"] = {"of": groups.ids, "size": len(groups)}
        named = {"paths": paths[groups.first], "folded": folded[groups.first]}
        return {"kind": "tree"} | {name: each.map(printable).tolist() for name, each in named.items()}

    def rows_of_lines(self) -> dict[str, int]:
        """In the table of lines, if there is one."""
        lines = self._groups["line"][1][f.LINE].tolist() if "line" in self._groups else []
        return {line: row for row, line in enumerate(lines)}

    def categories(self) -> Panel:
        idle_ns = idle_time_ns(self._results.job.digest.processes)
        idle = {"name": "idle" if self._ledger.on_gpu.any() else "outside operators", "us": (idle_ns or 0) / 1000}
        about = (
            "Busy time, with overlap taken out."
            + " Idle time lies between each device's first and last work." * bool(idle_ns)
        )
        return {
            "kind": "categories",
            "title": "Where the time goes.",
            "about": about,
            "idle": idle if idle_ns else None,
        }

    def scatters(self) -> Iterator[Panel]:
        """A point for each row of the table of shapes, which must have been made."""
        ledger, (groups, keys) = self._ledger, self._groups["shape"]
        peaks = groups.max(ledger.peak.map(lambda peak: peak or 0).array(float) * (ledger.math_ns > 0))
        ways = apply(lambda *way: way, keys[f.UNIT], keys[f.PRECISION], peaks).distinct()
        styles = [
            {"name": f"{precision} {UNIT_TITLES.get(unit, unit)}", "peak": peak}
            | {"colour": palette.OF_PRECISION.get(precision, palette.GREY), "marker": _MARKERS.get(precision, "circle")}
            for unit, precision, peak in ways.values
        ]
        rates = {
            "kind": "scatter",
            "styles": styles,
            "styleOf": ways.codes,
            "y": {"name": "rate", "format": "flopRate"},
        }
        bandwidths = {
            device.hardware and device.hardware.bandwidth_gbs
            for device in ledger.device[ledger.math_ns > 0].used().values
        }
        sized = "A larger point took longer."
        if ((ledger.math_ns > 0) & (ledger.bytes > 0)).any():
            roofs = " Dashes are the most that the memory's bandwidth and each peak allow." * bool(peaks.any())
            yield rates | {
                "place": "roofline",
                "title": "Roofline.",
                "about": f"Each shape's rate against its arithmetic intensity.{roofs} {sized}",
                "x": {"name": "FLOP per byte moved", "format": "significant"},
                "bandwidth": bandwidths.pop() if len(bandwidths) == 1 else None,
            }
        if ((ledger.call_ns == 0) & (ledger.streamed_ns > 0)).any():
            yield {
                "kind": "scatter",
                "place": "bandwidth",
                "title": "Memory-bound kernels.",
                "about": f"These do no dense arithmetic, so the memory's bandwidth is their roof. {sized}",
                "styles": [{"name": "", "colour": palette.GREEN, "marker": "circle", "peak": 100}],
                "x": {"name": "bytes a call", "format": "size"},
                "y": {"name": "share of the bandwidth", "format": "percent", "linear": True},
            }
        if self._amounts["products"].any():
            yield rates | {
                "place": "sizes",
                "title": "Products by size.",
                "about": "Dashes are peaks. " * bool(peaks.any()) + sized,
                "x": {"name": "n of an n x n x n product with as many FLOPs", "format": "significant"},
            }

    def _keys(self, ledger: Ledger, fields: Sequence[Field]) -> dict[Field, Coded[Any]]:
        """A unit or precision that is not there is told from one that is not known."""
        keys = {key: ledger.columns[column_of(key)] for key in fields}
        if f.PRECISION in keys:
            multiplies = (ledger.call_ns > 0 if f.SHAPE in keys else ledger.math_ns > 0) | ledger.basis.isin("unknown")
            keys[f.PRECISION] = apply(_precision, ledger.precision, multiplies)
            keys[f.UNIT] = apply(_unit, ledger.unit, keys[f.PRECISION], ledger.category)
        return keys

    def _table(
        self, name: str, title: str | None, keys: dict[Field, Coded[Any]], measures: list[Field], rows: Array | None
    ) -> Panel:
        groups = Groups.of(*(column.distinct() for column in keys.values()))
        named = {key: column[groups.first] for key, column in keys.items()}
        self._groups[name] = groups, named
        self._groupings[name] = {
            "of": groups.ids if rows is None else np.where(rows, groups.ids, NONE),
            "size": len(groups),
        }
        columns = [
            names_column(key, column, "-" if index else absent(key))
            for index, (key, column) in enumerate(named.items())
            if not index or column.test(bool).any()
        ]
        measures = measures + [f.UNCOUNTED] * bool(rows is None and self._ledger.unknown_ns.any())
        columns += map(self._measure, filter(self._is_filled, measures))
        return {
            "kind": "table",
            "id": name,
            "title": title,
            "grouping": name,
            "size": len(groups),
            "order": "-busy_us" if f.BUSY in measures else "-duration_us",
            "columns": columns,
        }

    def _measure(self, field: Field) -> Panel:
        is_rate = field.quantity == f.RATE
        shown = field.headed(field.heading.replace("TFLOP/s", self._unit))
        return heading_of(shown, False) | {
            "format": _FORMATS.get(field.quantity, "significant"),
            "factor": self._factor if is_rate else 1,
        }

    def _is_filled(self, field: Field) -> bool:
        needs = {
            "peak_pct": "rated_ns",
            "bandwidth_pct": "streamed_ns",
            "gbs": "bytes_ns",
            "tflops": "math_ns",
            "tflops_with_helpers": "math_ns",
        }
        name = needs.get(field.name, field.name.replace("_us", "_ns"))
        return name not in self._amounts or name == "flops" or bool(self._amounts[name].any())


def _precision(precision: str, multiplies: bool) -> str:
    return precision if precision != "unknown" else _NOT_KNOWN if multiplies else _NO_ARITHMETIC


def _unit(unit: str, precision: str, category: str) -> str:
    if unit != "unknown":
        return unit
    return (
        "copy or fill" if category == "copies" else "other kernels" if precision == _NO_ARITHMETIC else "unnamed unit"
    )


def _amounts(ledger: Ledger) -> dict[str, Array]:
    time, least = ledger.duration_ns, np.maximum(ledger.ideal_ns * ~above_peak_by_a_bound(ledger), ledger.streaming_ns)
    return {name: ledger.columns[name] for name in _AMOUNTS} | {
        **{f"{phase}_ns": time * ledger.phase.isin(phase) for phase in PHASES},
        "near_ns": time * ledger.source.test(lambda source: source and source.near),
        "bound_ns": np.minimum(least, time),
        "judged_ns": time * (least > 0),
        "products": ledger.calls * ledger.gemm.test(bool) * (ledger.math_ns > 0),
    }


def _compact(values: Array, duration_ns: Array, name: str) -> Array | str:
    """Most amounts are either a row's whole time or nothing."""
    numbers = values.astype(float)
    if name != "duration_ns" and ((numbers == 0) | (numbers == duration_ns)).all():
        return _digits(numbers != 0)
    return values if values.dtype.kind == "i" else np.round(numbers, 4)


def _digits(mask: Array) -> str:
    return (mask.astype(np.uint8) + ord("0")).tobytes().decode()
