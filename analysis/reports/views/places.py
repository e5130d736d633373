"""Where in the program the work was: by module, class, line, label and phase."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from torchflops.analysis.join.tables import PHASES, Ledger, Phase
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.places import enclosing, module_names, or_else_its_kind, with_lines
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.grouping import column_of, grouped, innermost
from torchflops.analysis.reports.views.sheet import Columns, Sheet, Split, Tree, View
from torchflops.columns import Array, Groups

_TIMES: dict[Phase, Field] = {"forward": f.FORWARD_TIME, "backward": f.BACKWARD_TIME, "optimizer": f.OPTIMIZER_TIME}
_FLOPS = {phase: Field(f"{phase}_flops", f.WORK, phase, f"FLOPs in the {phase} phase") for phase in PHASES}
_RATES = [f.TFLOPS, f.PEAK_PCT, f.BANDWIDTH_PCT]
_SHOWN = [f.FLOPS, f.DURATION, f.TIME_PCT, f.FORWARD_TIME, f.BACKWARD_TIME, *_RATES]
_TOTAL_FLOPS = Field("total_flops", f.WORK, "FLOP with children", "Its own FLOPs and those of all modules inside it")
_TOTAL_TIME = Field("total_us", f.TIME, "time with children", "Its own time and that of all modules inside it")

_Extra = Callable[[Ledger, Groups], Columns]


def _by_place(subject: Subject, split: Split, tree: Tree, extra: _Extra = lambda *_: {}) -> Sheet:
    """Each launch counts for its innermost place alone, so the rows add up to the total."""
    ledger = split.prepared(subject.ledger, tree)
    groups = Groups.of(*(ledger.columns[column_of(key)].distinct() for key in split.keys))
    inside = {phase: ledger.phase.isin(phase) for phase in PHASES}
    columns: Columns = {
        **{_TIMES[phase]: groups.sum(ledger.duration_ns * rows) / 1000 for phase, rows in inside.items()},
        **{_FLOPS[phase]: groups.sum(np.where(rows, ledger.flops, 0)) for phase, rows in inside.items()},
        **extra(ledger, groups),
    }
    return grouped(ledger, *split.keys, extra=lambda _: columns)


def _with_children(ledger: Ledger, groups: Groups) -> Columns:
    paths, places = ledger.module[groups.first].tolist(), Groups.of(groups.ids, ledger.model.distinct())
    holders = [
        {*enclosing(path or ""), model}
        for path, model in zip(ledger.module[places.first].tolist(), ledger.model[places.first].tolist(), strict=True)
    ]

    def totals(own: Array) -> Array:
        sums = Counter[str | None]()
        for names, amount in zip(holders, places.sum(own).tolist(), strict=True):
            sums.update(dict.fromkeys(names, amount))
        return np.array([sums[path] for path in paths], own.dtype)

    return {_TOTAL_FLOPS: totals(ledger.flops), _TOTAL_TIME: totals(ledger.duration_ns) / 1000}


def near_time(ledger: Ledger, groups: Groups) -> Columns:
    return {f.NEAR: groups.sum(ledger.duration_ns * ledger.source.test(lambda source: source and source.near)) / 1000}


_MODULES = Split([f.MODULE], lambda ledger, tree: ledger.assign(module=module_names(ledger, tree.depth, tree.fold)))
_CLASSES = Split([f.CLASS], lambda ledger, _: ledger.assign(module_class=or_else_its_kind(ledger, ledger.module_class)))
_LINES = Split([f.LINE, f.FUNCTION], lambda ledger, _: with_lines(ledger))
_LABELS = Split([f.LABEL], lambda ledger, _: ledger.assign(label=innermost(ledger.labels)))


def module_view(tree: Tree) -> View:
    own = [f.FLOPS.headed("own FLOP"), f.DURATION.headed("own time"), f.TIME_PCT, _TOTAL_FLOPS, _TOTAL_TIME]
    return View(
        "module",
        "Innermost module, with its own share; --depth rolls modules up",
        lambda subject: _by_place(subject, _MODULES, tree, _with_children),
        [f.MODULE, *(_SHOWN if tree.depth else [*own, f.FORWARD_TIME, f.BACKWARD_TIME, *_RATES])],
        "Modules",
        split=_MODULES,
    )


def _view(name: str, meaning: str, split: Split, shown: list[Field], title: str, extra: _Extra = lambda *_: {}) -> View:
    def build(subject: Subject) -> Sheet:
        return _by_place(subject, split, Tree(), extra)

    return View(name, meaning, build, [*split.keys, *shown], title, split=split)


CLASS_VIEW = _view("class", "Class of the innermost module", _CLASSES, _SHOWN, "Classes")
LINE_VIEW = _view("line", "Line of your code or the model's", _LINES, [*_SHOWN, f.NEAR], "Lines", near_time)
LABEL_VIEW = _view("label", "Innermost label or region", _LABELS, [*_SHOWN[:5], f.OPTIMIZER_TIME, *_RATES], "Labels")
PHASE_VIEW = View(
    "phase",
    "Forward, backward and optimizer",
    lambda subject: grouped(subject.ledger, f.PHASE),
    [f.PHASE, f.FLOPS, f.DURATION, f.TIME_PCT, *_RATES],
    "Phases",
    split=Split([f.PHASE]),
)
