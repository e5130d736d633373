"""Each step's FLOPs, against counts by hand."""

import gc
import json
import math
import pickle
import threading
import time
import tracemalloc
import warnings

import pandas as pd
import pytest
import torch
from small_model import LAYERS, LONG, WIDTH, counts, forward_flops, mlp, trainer_of, training_flops
from support import since_torch_2_9
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchflops
from torchflops import Meter, TorchflopsError


def test_a_step_has_its_flops_time_rate_and_mfu():
    train = trainer_of(mlp())
    with Meter(mfu_peak=2) as meter:
        for _ in range(3):
            train()
            time.sleep(0.02)
            reading = meter.step(tokens=100)
    assert (reading["step"], reading["stage"], reading["flops_basis"]) == (2, "train", "exact")
    assert reading["model_flops"] == training_flops(8) and reading["step_us"] > 20_000
    assert reading["tflops"] == pytest.approx(reading["model_flops"] / reading["step_us"] / 1e6)
    assert reading["mfu_pct"] == pytest.approx(100 * reading["tflops"] / 2)
    assert reading["tokens_per_second"] == pytest.approx(100e6 / reading["step_us"])
    assert json.loads(json.dumps(reading)) == reading
    assert list(meter.history.step) == [0, 1, 2] and list(meter.history) == list(reading)


def test_a_cpu_has_no_mfu_and_says_why():
    with Meter() as meter:
        trainer_of(mlp())()
        reading = meter.step()
    assert reading["mfu_pct"] is None and "peak" in reading["mfu_withheld"] and reading["tflops"] > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_counts_once(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = mlp()[0], mlp()[1:]

        def forward(self, x):
            return checkpoint(self.rest, self.first(x), use_reentrant=reentrant)

    train = trainer_of(Model())
    assert counts(lambda n: train()) == [training_flops(8)] * LONG


def test_an_evaluation_inside_a_training_step_is_left_out():
    model = mlp()
    train = trainer_of(model)

    def step(number):
        if number % 20 == 0:
            with torch.no_grad():
                model.eval()(torch.ones(64, WIDTH)) @ torch.ones(WIDTH, 9)
                model.train()
        train()

    assert counts(step) == [training_flops(8)] * LONG


def test_a_step_that_only_evaluates_has_that_work():
    model = mlp()
    train = trainer_of(model)
    with Meter() as meter:
        train()
        meter.step()
        with torch.inference_mode():
            model.eval()(torch.ones(5, WIDTH))
        reading = meter.step()
    assert (reading["stage"], reading["model_flops"]) == ("eval", forward_flops(5))


@since_torch_2_9
def test_a_teacher_counts_and_an_optimizers_products_do_not():
    student, teacher = nn.Linear(WIDTH, WIDTH, bias=False), mlp().eval()
    train = trainer_of(student, torch.optim.Muon(student.parameters()))

    def step(_):
        with torch.no_grad():
            teacher(torch.ones(8, WIDTH))
        train()

    assert counts(step, 30) == [training_flops(8, 1) + forward_flops(8)] * 30


@pytest.mark.parametrize("period", [1, 7])
def test_a_pass_in_eval_mode_that_is_differentiated_is_training(period):
    model = mlp()
    train = trainer_of(model)

    def step(number):
        if number % period == 0:
            x = torch.ones(8, WIDTH, requires_grad=True)
            torch.autograd.grad(model.eval()(x).sum(), x)
            model.train()
        train()

    assert counts(step, 30) == [training_flops(8) + 2 * forward_flops(8) * (n % period == 0) for n in range(30)]


def test_a_whole_model_may_be_checkpointed_in_some_steps():
    model = mlp()

    def step(number):
        x = torch.ones(8, WIDTH, requires_grad=True)
        (checkpoint(model, x, use_reentrant=True) if number % 4 == 3 else model(x)).sum().backward()

    assert counts(step, 20) == [3 * forward_flops(8)] * 20


def test_an_optimizer_that_calls_the_model_adds_no_work_of_its_own():
    model, calls = mlp(), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def loss():
        optimizer.zero_grad()
        calls.append(value := (model(torch.ones(8, WIDTH)) - 0.3).square().sum())
        value.backward()
        return value

    assert counts(lambda _: optimizer.step(loss), 1) == [len(calls) * training_flops(8)]


def test_a_cell_that_is_run_again_appends_and_a_copy_is_a_new_meter():
    train, meters = trainer_of(mlp()), []
    for _ in range(3):
        meters.append(Meter(output="steps.csv").start())
        train()
        meters[-1].step()
    assert list(pd.read_csv("steps.csv").model_flops) == [training_flops(8)] * 3
    assert pickle.loads(pickle.dumps(meters[0])).history.empty
    [each.close() for each in meters]


def test_attention_follows_its_mask():
    query = torch.ones(1, 2, 16, 8)

    def step(number):
        mask = (torch.arange(16) <= number % 16).expand(16, 16)
        functional.scaled_dot_product_attention(query, query, query, mask)

    assert counts(step, 40) == [4 * 2 * 8 * 16 * (n % 16 + 1) for n in range(40)]


def test_the_programs_own_profiler_works_and_sees_each_product_once():
    train = trainer_of(mlp())
    with Meter() as meter, torch.profiler.profile() as profile:
        train()
        reading = meter.step()
    assert reading["model_flops"] == training_flops(8)
    assert sum(each.count for each in profile.key_averages() if each.key == "aten::addmm") == LAYERS


def test_it_changes_no_result_and_leaves_nothing_behind():
    def weights(meter):
        torch.manual_seed(0)
        train = trainer_of(model := nn.Sequential(mlp(), nn.Dropout()))
        for _ in range(20):
            train()
            meter and meter.step()
        return torch.cat([each.flatten() for each in model.parameters()])

    def state():
        return torch._C._dispatch_dump("aten::bmm"), nn.Module.__call__.__code__, torch.autograd._engine_run_backward

    before = state()
    with Meter() as meter:
        assert torch.equal(weights(meter), weights(None))
    assert state() == before
    Meter().start()
    gc.collect()
    assert state() == before


def test_weights_can_still_be_swapped():
    model = mlp()
    with Meter():
        model(torch.ones(8, WIDTH))
        torch.utils.swap_tensors(model[0][0].weight, nn.Parameter(torch.zeros(WIDTH, WIDTH)))
    assert not model[0][0].weight.any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_layer_may_be_scripted():
    model = mlp()
    model[1][0] = torch.jit.script(model[1][0])
    train = trainer_of(model)
    assert counts(lambda _: train(), 20) == [training_flops(8)] * 20


def test_an_operator_without_a_formula_gives_a_null_until_it_has_one():
    @torch.library.custom_op("metered::slow", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.01)
        return x.clone()

    layer = nn.Linear(WIDTH, WIDTH)
    with Meter() as meter:
        slow(layer(torch.ones(8, WIDTH)).detach())
        reading = meter.step()
    assert (reading["model_flops"], reading["tflops"], reading["flops_basis"]) == (None, None, "unknown")
    assert "metered::slow" in reading["mfu_withheld"] and reading["step_us"] > 10_000
    torchflops.register_formula(slow, lambda x: 1000 * x.numel)
    assert counts(lambda _: slow(layer(torch.ones(8, WIDTH)).detach()), 1) == [forward_flops(8, 1) + 8000 * WIDTH]


def test_a_region_stands_for_all_inside_it():
    model = mlp()

    def step(number):
        with torchflops.region("solver", flops=1000 + number // 20):
            model(torch.ones(8, WIDTH))
        model(torch.ones(8, WIDTH))

    assert counts(step, 50) == [1000 + n // 20 + forward_flops(8) for n in range(50)]


def test_work_that_was_not_seen_or_did_not_run_is_no_zero():
    with Meter() as meter:
        torch.ones(8, 8, device="meta") @ torch.ones(8, 8, device="meta")
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.ones(2, 3) @ torch.ones(2, 3)
        reading = meter.step()
    assert reading["model_flops"] is None and "no arithmetic" in reading["mfu_withheld"]


def test_threads_add_up():
    model = mlp()

    def step(_):
        threads = [threading.Thread(target=model, args=(torch.ones(rows, WIDTH),)) for rows in (3, 3, 5)]
        [each.start() for each in threads]
        [each.join() for each in threads]

    assert counts(step, 60) == [forward_flops(11)] * 60


def test_after_a_failure_it_warns_once_and_training_goes_on():
    @torch.library.custom_op("metered::broken", mutates_args=())
    def broken(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    torchflops.register_formula(broken, lambda x: 1 / 0)
    train = trainer_of(mlp())

    def step(number):
        train()
        assert number < 2 or broken(torch.ones(1)) == 2

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert counts(step, 5) == [training_flops(8)] * 2 + [None] * 3
    assert ["metered::broken" in str(each.message) for each in warned] == [True]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert counts(step, 5)[-1] is None


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr("torchflops.metering.meter.HISTORY_STEPS", 100)
    monkeypatch.setattr("torchflops.metering.calls.Calls.forget.__defaults__", (50,))
    layer, sizes = nn.Linear(1, 1), []
    with Meter() as meter:
        tracemalloc.start()
        for number in range(4000):
            layer(torch.ones(1 + number, 1)).sum().backward()
            meter.step()
            if number % 1000 == 999:
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[-1] - sizes[0] < 100_000 and list(meter.history.step) == list(range(3900, 4000))


def test_a_very_long_step_is_summed_as_it_goes():
    a = torch.ones(2, 2)
    assert counts(lambda _: [a @ a for _ in range(120_000)], 1) == [16 * 120_000]


def test_tokens_may_be_a_tensor_and_bad_input_is_refused():
    with Meter() as meter:
        assert meter.step(tokens=torch.tensor([[1, 1, 0], [1, 0, 0]]))["tokens"] == 3
        assert meter.step(tokens=torch.ones(64, 2048, dtype=torch.float16))["tokens"] == 64 * 2048
        for bad in (-1, "7", math.nan):
            with pytest.raises(TorchflopsError, match="tokens"):
                meter.step(tokens=bad)
    with pytest.raises(TorchflopsError, match="not running"):
        meter.step()
    for options in ({"mfu_peak": 0}, {"hardware": "H999"}, {"output": "steps.parquet"}):
        with pytest.raises(TorchflopsError):
            Meter(**options)


def test_a_qr_is_counted_by_its_mode():
    matrix = torch.ones(12, 12)
    assert counts(lambda n: torch.linalg.qr(matrix, mode=["r", "reduced"][n]), 2) == [4 * 12**3 // 3, 8 * 12**3 // 3]
