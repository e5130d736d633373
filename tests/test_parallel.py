import itertools
import os
import time

import pytest

from torchflops.parallel import map_buffers, ordered_map


@pytest.mark.parametrize("workers", [1, 3])
def test_results_come_in_order_however_long_each_takes(workers):
    assert list(ordered_map(lambda n: time.sleep(0.01 * (n % 3)) or n * n, range(30), workers)) == [
        n * n for n in range(30)
    ]


def test_few_items_stay_in_this_process_and_many_do_not():
    assert set(ordered_map(lambda _: os.getpid(), range(3), 2)) == {os.getpid()}
    assert os.getpid() not in set(ordered_map(lambda _: os.getpid(), range(20), 2))


def test_only_a_few_items_are_held_at_a_time():
    endless = itertools.count()
    results = ordered_map(abs, endless, 2)
    assert [next(results) for _ in range(5)] == [0, 1, 2, 3, 4] and next(endless) < 20
    results.close()


def test_a_workers_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(ordered_map(lambda n: 1 / (n - 15), range(20), 2))


def test_buffers_arrive_whole_although_their_slots_are_reused():
    buffers = [bytes([n]) * (3 * 2**20 if n == 7 else 1000 + n) for n in range(40)]
    assert list(map_buffers(bytes, buffers, 2)) == buffers
