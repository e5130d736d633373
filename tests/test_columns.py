import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, script

from torchflops.columns import NONE, Coded, Groups, Table, apply, lookup, narrowed
from torchflops.trace.events import event_table

WORDS = st.lists(st.sampled_from([*"abcdefghij", None]), max_size=40)
PAIRS = st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([-5, 0, 1, 2**62])), max_size=40)


@given(WORDS, WORDS)
def test_a_coded_column_acts_like_its_list(words, more):
    column = Coded.of(words)
    assert Coded.concat([column, Coded.of(more)]).tolist() == words + more
    assert column[::2].used().tolist() == words[::2] and set(column[::2].used().values) == set(words[::2])
    for wanted in (["a"], [*"abcdefgh"]):  # few and many codes take different ways
        assert (
            column.isin(*wanted).tolist() == column.test(wanted.__contains__).tolist() == [w in wanted for w in words]
        )
    merged = column.map(lambda word: word is None).distinct()
    assert merged.tolist() == [word is None for word in words] and len(set(merged.values)) == len(merged.values)


def test_taking_and_replacing_rows():
    column = Coded.of("abc")
    assert column.take(np.array([2, NONE, 0]), "-").tolist() == ["c", "-", "a"]
    assert column.replace(np.array([0, 2]), Coded.of("xy")).tolist() == ["x", "b", "y"] and column.at(0) == "a"
    assert Coded.of([]).take(np.array([NONE]), "-").tolist() == ["-"]
    assert lookup(np.array([7, 3, 7, NONE]), np.array([7, 4, NONE, 3])).tolist() == [0, NONE, NONE, 1]


@given(PAIRS)
def test_groups_agree_with_a_dictionary(pairs):
    rows = defaultdict(list)
    for row, pair in enumerate(pairs):
        rows[pair].append(row)
    groups = Groups.of(Coded.of(word for word, _ in pairs), np.array([number for _, number in pairs], np.int64))
    found, position = [each.tolist() for each in groups.rows()], np.arange(len(pairs))
    assert sorted(found) == sorted(rows.values())
    assert groups.first.tolist() == groups.min(position).tolist() == [each[0] for each in found]
    assert groups.max(position).tolist() == [each[-1] for each in found]
    assert groups.sum(position.astype(object) * 10**30).tolist() == [sum(each) * 10**30 for each in found]


def test_many_wide_keys_do_not_overflow():
    wide = Coded(np.array([0, 1, 0]), range(2**40))
    assert Groups.of(wide, wide, wide).ids.tolist() == [0, 1, 0]


def test_apply_runs_once_for_each_combination():
    calls = []
    result = apply(lambda word, number: calls.append(word) or word * number, Coded.of("abab"), np.array([1, 2, 1, 3]))
    assert result.tolist() == ["a", "bb", "a", "bbb"] and len(calls) == 3


def test_a_table_refuses_a_column_that_it_does_not_declare():
    with pytest.raises(TypeError, match="duraton_ns"):
        event_table(1).assign(duraton_ns=np.zeros(1))
    assert Table(x=np.array([1.0, np.nan])).records() == [{"x": 1.0}, {"x": None}]


def test_mypy_catches_a_misspelt_column_category_or_key():
    pytest.importorskip("mypy")
    mistakes = script("""
        from torchflops import Report
        from torchflops.analysis.join.tables import Launches
        from torchflops.trace.events import Events
        def check(launches: Launches, events: Events, report: Report) -> None:
            launches.duraton_ns
            launches.category.isin("matmull")
            events.category.isin("kernal")
            report.summary["totals"]["flop"]
            launches.category.isin("matmul"), report.summary["totals"]["flops"]
    """)
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--cache-dir",
        Path.cwd() / "cache",
        "--no-site-packages",
        "--follow-imports=silent",
        Path(mistakes).resolve(),
    ]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["6", "7", "8", "9"], lines


@pytest.mark.parametrize("size", [126, 127, 128, 129, 2**15 - 1, 2**15])
def test_codes_widen_before_they_would_wrap(size):
    column = Coded.of(range(size))
    assert column.take(np.array([NONE, size - 1]), "-").tolist() == ["-", size - 1]
    assert column.replace(np.array([0, 1]), Coded.of("xy")).tolist() == ["x", "y", *range(2, size)]
    assert Coded.concat([column, Coded.of("xy")]).tolist() == [*range(size), "x", "y"]


def test_identifiers_are_narrowed_only_if_they_fit_and_shift_without_wrapping():
    assert narrowed(np.array([NONE, 2**31])).tolist() == [NONE, 2**31]
    events = event_table(2, correlation=narrowed(np.array([NONE, 2**31 - 1])))
    assert events.renumbered(5).correlation.tolist() == [NONE, 2**31 + 4]
