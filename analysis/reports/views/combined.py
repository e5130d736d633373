"""Several views as one, with a row for each combination."""

from collections.abc import Sequence

from torchflops.analysis.join.tables import Descriptions, Ledger
from torchflops.analysis.metrics.ledger import summed
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.grouping import column_of, grouped
from torchflops.analysis.reports.views.places import near_time
from torchflops.analysis.reports.views.sheet import Sheet, Split, Tree, View
from torchflops.columns import Groups

_MEASURES = [f.LAUNCHES, f.FLOPS, f.DURATION, f.TIME_PCT, f.TFLOPS, f.PEAK_PCT, f.BANDWIDTH_PCT]


def split_ledger(subject: Subject, splits: Sequence[Split], tree: Tree) -> Ledger:
    """With a column for each of their keys."""
    ledger = subject.ledger
    if finer := [key.name for split in splits for key in split.keys if key in (f.STEP, f.RANK)]:
        ledger = Ledger.concat([summed(each, *Descriptions.declared(), *finer) for each in subject.launches()])
    prepared = [(split, split.prepared(ledger, tree)) for split in splits]
    return ledger.assign(**{name: own.columns[name] for split, own in prepared for name in map(column_of, split.keys)})


def combined(views: Sequence[View], tree: Tree) -> View:
    splits = [view.split for view in views if view.split]
    keys = list(dict.fromkeys(key for split in splits for key in split.keys))
    shown = dict.fromkeys(each for view in views for each in view.shown if view.split and each in view.split.keys)

    def build(subject: Subject) -> Sheet:
        ledger = split_ledger(subject, splits, tree)
        groups = Groups.of(*(ledger.columns[column_of(key)].distinct() for key in keys))
        near = near_time(ledger, groups) if f.LINE in keys else {}
        return grouped(ledger, *keys, extra=lambda table: {f.CALLS: table.calls} | near)

    return View(",".join(view.name for view in views), "", build, [*shown, *_MEASURES, f.NEAR], None)
