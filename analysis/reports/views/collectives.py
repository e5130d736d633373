"""Communication by kind and size."""

import numpy as np

from torchflops.analysis.metrics.collectives import bus_factor
from torchflops.analysis.metrics.ledger import ratio
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.subject import Subject
from torchflops.analysis.reports.views.sheet import Columns, Sheet, Split, View
from torchflops.columns import Groups

WAIT = Field("wait_us", f.TIME, "waiting", "Time in collectives before the last rank had arrived")
_SIZE = Field("bytes", f.SIZE, "size", "One call's larger buffer on one rank, as nccl-tests gives it")
_RANKS = Field("ranks", f.INTEGER, "ranks", "The size of the process group")
_TRANSFER = Field("transfer_us", f.TIME, "transfer", "Time in collectives once all ranks had arrived")
_RATE = Field("gbs", f.BANDWIDTH, "GB/s", "The size over the transfer time, or without that over the whole time")
_BUS = Field("bus_gbs", f.BANDWIDTH, "bus GB/s", "That rate as nccl-tests scales it, to be held against a link's speed")


def _build(subject: Subject) -> Sheet:
    table = subject.exchanges
    kinds = table.collective.map(lambda each: each._replace(group=None)).distinct()
    groups, matched = Groups.of(kinds), ~np.isnan(table.wait_ns)
    kinds, calls, duration = kinds[groups.first], np.bincount(groups.ids), groups.sum(table.duration_ns)
    timed, wait = groups.sum(matched), groups.sum(np.nan_to_num(table.wait_ns))
    transfer = groups.sum(table.duration_ns * matched) - wait
    sizes = kinds.map(lambda each: each.bytes or np.nan).array(float)
    rate = np.where(timed > 0, ratio(sizes * timed, transfer), ratio(sizes * calls, duration))
    columns: Columns = {
        f.COLLECTIVE: kinds.map(lambda each: each.name),
        _SIZE: kinds.map(lambda each: each.bytes),
        _RANKS: kinds.map(lambda each: each.ranks),
        f.LAUNCHES: calls,
        f.DURATION: duration / 1000,
        WAIT: np.where(timed > 0, wait / 1000, np.nan),
        _TRANSFER: np.where(timed > 0, transfer / 1000, np.nan),
        _RATE: rate,
        _BUS: rate * kinds.map(lambda each: np.nan if (factor := bus_factor(each)) is None else factor).array(float),
    }
    return Sheet(columns)[np.argsort(-duration, kind="stable")]


COLLECTIVE_VIEW = View(
    "collective",
    "Kind and size of communication, with its bus bandwidth",
    _build,
    [f.COLLECTIVE, _SIZE, _RANKS, f.LAUNCHES, f.DURATION, WAIT, _TRANSFER, _RATE, _BUS],
    "Collectives",
    split=Split(
        [f.COLLECTIVE],
        lambda ledger, _: ledger.assign(
            collective=ledger.collective.map(lambda each: each.name if each else "(no collective)")
        ),
    ),
)
