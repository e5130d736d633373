import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from torchflops.columns import NONE, Coded
from torchflops.trace.events import event_table
from torchflops.trace.spans import Spans

TREES = st.recursive(st.just([]), lambda children: st.lists(children, max_size=4), max_leaves=25)


def laid_out(trees):
    """Events for each thread's tree, on overlapping clocks, and each event's parent."""
    rows, parents = [], []

    def place(tree, thread, start, parent):
        rows.append(None), parents.append(parent)
        row, end = len(rows) - 1, start + 1
        for child in tree:
            end = place(child, thread, end, row) + 1
        rows[row] = start, end - start, thread
        return end

    for thread, tree in enumerate(trees):
        place(tree, thread, 0, NONE)
    start, duration, thread = np.array(rows).T
    ops = Coded.full(len(rows), "op")
    return event_table(len(rows), category=ops, start_ns=start, duration_ns=duration, thread=thread), parents


def ancestry(row, parents):
    return [] if row == NONE else [row, *ancestry(parents[row], parents)]


@given(st.lists(TREES, min_size=1, max_size=3), st.randoms())
def test_spans_agree_with_walking_up_the_tree(trees, chance):
    events, parents = laid_out(trees)
    everything = np.arange(len(events))
    chosen = np.array([chance.random() < 0.6 for _ in everything])
    spans, around = (
        Spans(events, chosen),
        [[each for each in ancestry(row, parents) if chosen[each]] for row in everything],
    )
    assert spans.around(everything).tolist() == [[*each, NONE][0] for each in around]
    assert spans.parents.tolist() == [[*around[row], NONE][1] for row in spans.rows]
    assert spans.outermost().around(everything).tolist() == [[NONE, *each][-1] for each in around]
    assert all(len(around[row]) == depth for depth, rows in enumerate(spans.levels(), 1) for row in rows)
    asked = chance.randrange(len(events))
    assert set(np.flatnonzero(spans.holding(np.array([asked])))) == set(around[asked])
    assert set(spans.holding_none_of(np.array([asked]))) == set(spans.rows) - set(around[asked])


def test_threads_are_apart_unless_laid_on_one_line():
    events, _ = laid_out([[[], []], []])
    outer, asked = np.array([0]), np.array([3, NONE])
    assert Spans(events, outer).around(asked).tolist() == [NONE, NONE]
    assert Spans(events, outer, any_thread=True).around(asked).tolist() == [0, NONE]
    assert Spans(events, outer).at(np.array([2, 2, 99]), np.array([0, 1, 0])).tolist() == [0, NONE, NONE]
