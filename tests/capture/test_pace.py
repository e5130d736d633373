"""MFU's time is the program's own. Sleeping gives the steps known times, and a longer one under the profiler."""

import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from support import COMMAND, product, record_script, run, script
from torch import nn

import torchflops

UNIT_MS = 3


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Waking others takes milliseconds on a busy machine."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def rest(units):
    time.sleep(UNIT_MS * (units + 20 * torch.autograd.profiler._is_profiler_enabled) / 1000)


def own_units():
    steps = torchflops.analyze("run.parquet").by("step").dropna(subset="step")
    return (steps.unprofiled_step_us.astype(float) / 1000 / UNIT_MS).tolist()


def loop(work, count=24, **window):
    with torchflops.record("run.parquet", steps_from="manual", **{"skip": 10, "steps": 3} | window) as recording:
        for step in range(count):
            rest(work(step))
            recording.step()


def about(*units):
    return pytest.approx([each + 1.5 for each in units], abs=3, nan_ok=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_time_is_related_to_length_where_no_length_repeats(compiled):
    model = nn.Linear(8, 8)
    call = torch.compile(lambda batch: model(batch["x"]), backend="eager", dynamic=True)
    call = call if compiled else lambda batch: model(batch["x"])

    def work(step):
        call({"x": torch.ones(length := 10 + 2 * (step * 7 % 24), 8)})
        return length

    loop(work)
    assert own_units() == about(54, 20, 34)


@pytest.mark.parametrize(("where", "count"), [("argument", 13), ("argument", 24), ("model", 24)])
def test_a_growing_cache_is_not_given_the_time_of_cheaper_steps(where, count):
    class Cache:
        keys = None

    class Model(nn.Linear):
        def forward(self, x, cache=None):
            return super().forward(x) @ (cache or self).keys

    model, cache = Model(8, 8), Cache()

    def work(step):
        model.keys = cache.keys = torch.ones(8, step + 1)
        model(torch.ones(2, 8), cache if where == "argument" else None)
        return 3 * step

    loop(work, count)
    assert own_units() == about(30, 33, 36)


@pytest.mark.parametrize("change", ["batch grows", "layer is unfrozen"])
@pytest.mark.parametrize(("count", "expected"), [(13, float("nan")), (20, 25)])
def test_steps_that_did_other_work_are_not_used(change, count, expected):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

    def work(step):
        model[0].requires_grad_(step >= 10 and change == "layer is unfrozen")
        model(torch.ones(4 + (step >= 10 and change == "batch grows"), 8)).sum().backward()
        return 25 if step >= 10 else 5

    loop(work, count)
    assert own_units() == about(*[expected] * 3)


def test_recurring_stalls_set_the_pace_and_a_later_slowdown_does_not():
    loop(lambda step: (product(), 2 + 40 * (step % 4 == 0))[1], 54, steps=4)
    assert own_units() == pytest.approx([10] * 4, abs=4)
    Path("run.parquet").unlink()
    loop(lambda step: (product(), 5 if step < 13 else 40)[1], 24)
    assert own_units() == about(5, 5, 5)


@pytest.mark.parametrize(("stalls", "expected"), [(range(8, 999, 16), 8), (range(15, 999, 16), 8), ((40, 90), 2)])
def test_a_stall_in_every_sixteenth_step_sets_the_pace_and_two_alone_do_not(stalls, expected):
    loop(lambda step: (product(), 2 + 96 * (step in stalls))[1], 113)
    assert own_units() == about(*[expected] * 3)


def test_stalls_set_the_pace_though_no_recorded_step_had_one_and_the_profiler_costs_nothing():
    with torchflops.record("run.parquet", steps_from="manual", skip=10, steps=3) as recording:
        for step in range(110):
            product()
            time.sleep(UNIT_MS * (4 + 64 * (step % 8 == 7)) / 1000)
            recording.step()
    assert own_units() == about(12, 12, 12)


@pytest.mark.parametrize("every", [1, 3])
def test_loading_stays_with_training_and_an_evaluations_time_does_not(every):
    class Model(nn.Linear):
        def forward(self, x):
            time.sleep(0 if self.training else 0.03)
            return super().forward(x)

    model, x = Model(8, 8), torch.ones(4, 8)
    optimizer = torch.optim.SGD(model.parameters())
    with torchflops.record("run.parquet", skip=6, steps=2):
        for step in range(16):
            with torch.no_grad():
                for _ in range(2 * (step % every == 0)):
                    model.eval()(x)
            time.sleep(0.06)
            model.train()(x).sum().backward()
            optimizer.step()
    steps = torchflops.analyze("run.parquet").by("step").dropna(subset="step")
    expected = [{"train": 75_000, "eval": 42_000}[each] for each in steps.stage]
    assert steps.unprofiled_step_us.tolist() == pytest.approx(expected, abs=15_000) == steps.step_us.tolist()


def test_a_schedules_rests_are_timed():
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
    loop(lambda _: (product(), 10)[1], 12, skip=0, steps=None, schedule=schedule)
    assert own_units() == about(10, 10)


LONG_RUN = """
import os, sys, time, torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters())
for step in range({steps}):
    model(torch.ones(4, 8)).sum().backward()
    time.sleep(0.01 + 0.03 * torch.autograd.profiler._is_profiler_enabled)
    optimizer.step()
{then}
"""


def test_a_run_with_no_window_is_timed_after_its_budget_and_the_report_has_one_time_base():
    _, report = record_script(LONG_RUN.format(steps=60, then=""), "--max-ops", 500)
    step, totals = report.summary["steps"], report.summary["totals"]
    assert 10_000 < step["unprofiled_step_us"] < 25_000 and totals["time_base"] == "unprofiled"
    assert step["idle_us"] == pytest.approx(step["unprofiled_step_us"] - step["busy_us"], rel=0.1)
    assert totals["wall_us"] < 25_000 * (step["count"] - 1) + totals["busy_us"]
    assert "lower bound" not in run("analyze", "run.parquet", "--mfu-peak", 1).stdout


def test_if_every_step_was_profiled_the_mfu_line_says_so():
    record_script(LONG_RUN.format(steps=4, then=""))
    assert " MFU      at least " in run("analyze", "run.parquet", "--mfu-peak", 1).stdout


@pytest.mark.parametrize("then", ["time.sleep(100)", "import ctypes; ctypes.string_at(0)"])
def test_the_trace_is_written_if_the_program_hangs_or_crashes_while_steps_are_timed(then):
    program = script(LONG_RUN.format(steps=8, then=then))
    with subprocess.Popen([*COMMAND, "record", "-o", "run.parquet", "--steps", "3", program]) as process:
        deadline = time.time() + 60
        while not Path("run.parquet").exists() and time.time() < deadline:
            time.sleep(0.1)
        process.terminate()
    assert process.returncode == -(signal.SIGTERM if "sleep" in then else signal.SIGSEGV)
    assert torchflops.analyze("run.parquet").summary["steps"]["count"] == 3
