"""Tells a collective's transfer from its wait for other ranks. It needs no common clock."""

from collections.abc import Sequence

import numpy as np

from torchflops.analysis.join.tables import Collective, Launches
from torchflops.columns import Coded, Floats, Groups, Integers, Table

_AWAIT_ALL = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")


class Exchanges(Table):
    """A row for each collective that a rank ran, in order of time."""

    collective: Coded[Collective]
    step: Coded[int | None]
    duration_ns: Integers
    rank: Integers
    wait_ns: Floats
    """NaN where it has no counterpart on another rank."""


def exchanges_of(launches: Launches) -> Exchanges:
    own = launches.select("collective", "step", "duration_ns")[~launches.collective.isin(None)]
    return Exchanges(collective=own.collective.used(), step=own.step.used(), duration_ns=own.duration_ns)


def with_waits(by_rank: Sequence[tuple[int, Exchanges]]) -> Exchanges:
    """The rank that arrives last does not wait, so the shortest time among the ranks is the transfer."""
    table = Exchanges.concat([each.assign(rank=np.full(len(each), rank)) for rank, each in by_rank])
    kinds = table.collective.map(lambda each: (each.name, each.group)).distinct()
    series, own = Groups.of(kinds, table.step.distinct()), Groups.of(kinds, table.step.distinct(), table.rank)
    order, ordinal = np.argsort(own.ids, kind="stable"), np.zeros(len(table), np.int64)
    ordinal[order] = np.arange(len(table)) - np.searchsorted(own.ids[order], own.ids[order])
    same, counts = Groups.of(series.ids, ordinal), np.bincount(own.ids)[own.ids]
    matched = (series.min(counts) == series.max(counts))[series.ids] & (np.bincount(same.ids)[same.ids] > 1)
    matched &= table.collective.test(lambda each: each.name in _AWAIT_ALL)
    if not table.step.isin(None).all():  # the edges of the ranks' windows differ
        matched &= ~table.step.isin(None)
    return table.assign(wait_ns=np.where(matched, table.duration_ns - same.min(table.duration_ns)[same.ids], np.nan))


def waits_by_rank(table: Exchanges) -> dict[int, float]:
    matched = table[~np.isnan(table.wait_ns)]
    ranks = Groups.of(matched.rank)
    return dict(zip(matched.rank[ranks.first].tolist(), ranks.sum(matched.wait_ns).tolist(), strict=True))


def bus_factor(collective: Collective) -> float | None:
    """What nccl-tests multiplies bytes over time by, so that the result can be held against a link's speed."""
    if collective.name in ("broadcast", "reduce", "send", "recv", "send_recv"):
        return 1.0
    if not collective.ranks or collective.name in ("barrier", "other"):
        return None
    return (collective.ranks - 1) / collective.ranks * (2 if collective.name == "all_reduce" else 1)
