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
from support import TORCHRUN, run_python, script
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchflops
from torchflops import Meter, TorchflopsError, TorchflopsWarning

WIDTH, LAYERS = 32, 3
LONG = 120  # steps: the count is reused, and then checked


def forward_flops(rows, layers=LAYERS):
    return 2 * rows * WIDTH * WIDTH * layers


def training_flops(rows, layers=LAYERS):
    """The input needs no gradient."""
    return 3 * forward_flops(rows, layers) - forward_flops(rows, 1)


def mlp():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))


def trainer_of(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)

    def train(rows=8, *more):
        model(torch.ones(rows, WIDTH), *more).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return train


def counts(step, steps=LONG, **options):
    with Meter(**options) as meter:
        for number in range(steps):
            step(number)
            meter.step()
    return [None if pd.isna(each) else each for each in meter.history.model_flops]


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


@pytest.mark.parametrize("rows_of", [lambda n: 8, lambda n: 1 + n, lambda n: 3 if n % 25 == 24 else 8])
def test_shapes_may_change_at_any_step(rows_of):
    train = trainer_of(mlp())
    assert counts(lambda n: train(rows_of(n))) == [training_flops(rows_of(n)) for n in range(LONG)]


def test_the_number_of_accumulated_batches_may_change():
    model, batches = mlp(), [2 if n not in (30, 60) else n // 20 for n in range(LONG)]
    train = trainer_of(model)

    def step(number):
        for _ in range(batches[number] - 1):
            model(torch.ones(8, WIDTH)).sum().backward()
        train()

    assert counts(step) == [each * training_flops(8) for each in batches]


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


def test_a_teacher_counts_and_an_optimizers_products_do_not():
    student, teacher = nn.Linear(WIDTH, WIDTH, bias=False), mlp().eval()
    train = trainer_of(student, torch.optim.Muon(student.parameters()))

    def step(_):
        with torch.no_grad():
            teacher(torch.ones(8, WIDTH))
        train()

    assert counts(step, 30) == [training_flops(8, 1) + forward_flops(8)] * 30


def test_freezing_a_layer_changes_the_count_at_once():
    model = mlp()
    train = trainer_of(model)

    def step(number):
        model[1].requires_grad_(number < 40)
        train()

    assert counts(step, 50) == [training_flops(8)] * 40 + [training_flops(8) - forward_flops(8, 1)] * 10


def test_a_hidden_change_gives_a_null_and_never_the_old_count():
    class Growing(nn.Sequential):
        depth = 2

        def forward(self, x):
            for layer in list(self)[: self.depth]:
                x = layer(x)
            return x

    model = Growing(*mlp())
    train = trainer_of(model)

    def step(number):
        model.depth = 2 if number < 40 else 3
        train()

    assert counts(step, 50) == [training_flops(8, 2)] * 40 + [None] + [training_flops(8, 3)] * 9


def test_products_of_the_programs_own_are_never_reused():
    class Sliced(nn.Linear):
        rows = 8

        def forward(self, x):
            return x[: self.rows] @ self.weight

    model = Sliced(WIDTH, WIDTH)
    train = trainer_of(model)

    def step(number):
        model.rows = 8 if number < 40 else 2
        train()

    assert counts(step, 50) == [training_flops(8, 1)] * 40 + [training_flops(2, 1)] * 10


def test_a_change_that_shows_nowhere_is_withdrawn():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    model = Model(nn.Conv1d(8, 8, 1))
    train = trainer_of(model)

    def step(number):
        model[0].stride = (1 if number < 40 else 2,)
        train()

    with pytest.warns(TorchflopsWarning, match="may be wrong"):
        found = counts(step, 130, output="steps.csv")
    assert list(pd.read_csv("steps.csv").model_flops.fillna(0)) == [each or 0 for each in found]
    assert all(each in (None, 4 * 8 * 8 * WIDTH // (1 if n < 40 else 2)) for n, each in enumerate(found))
    assert found[-1] == 2 * 8 * 8 * WIDTH


class TwoHeads(nn.Module):
    head, tokens_for_second = 0, 0

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, size) for size in (WIDTH, 2 * WIDTH))

    def forward(self, x):
        return [self.heads[0](x), self.heads[1](x[: self.tokens_for_second])][self.head]


def another_head(model):
    model.head = 1
    return forward_flops(8, 1) + 4 * forward_flops(model.tokens_for_second, 1)


def a_smaller_weight(model):
    model.heads[1].weight.data, model.heads[1].bias.data = torch.ones(WIDTH, WIDTH), torch.ones(WIDTH)
    return training_flops(8, 1) + forward_flops(model.tokens_for_second, 1)


def more_tokens(model):
    model.tokens_for_second = 5
    return training_flops(8, 1) + 2 * forward_flops(5, 1)


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("change", [another_head, a_smaller_weight, more_tokens])
def test_a_late_change_inside_the_model_leaves_no_old_count(change, tokens):
    model, changed = TwoHeads(), []
    model.tokens_for_second, train = tokens, trainer_of(model)
    found = counts(lambda number: (number == 30 and changed.append(change(model)), train()), 34)
    assert found[30] in (None, *changed) and found[31:] == changed * 3


def test_inference_is_always_counted_in_full():
    model = mlp()

    def step(number):
        with torch.no_grad():
            x = model(torch.ones(8, WIDTH))
            number % 20 == 19 and torch.addmm(x, x, model[0][0].weight)

    assert counts(step, 45) == [forward_flops(8, LAYERS + (n % 20 == 19)) for n in range(45)]


def test_a_batch_under_vmap_may_grow():
    model = mlp()
    step = lambda number: torch.vmap(model)(torch.ones(4 + number // 30, WIDTH)).sum().backward()  # noqa: E731
    assert counts(step, 35) == [training_flops(4 + n // 30) for n in range(35)]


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


def test_each_layer_follows_its_own_input():
    class Pooled(nn.Module):
        kept = 2

        def __init__(self):
            super().__init__()
            self.first, self.second, self.head, self.conv = *mlp(), nn.Conv1d(1, 1, 3)

        def forward(self, x):
            return self.head(self.second(self.first(x)[: self.kept]).sum(0)).sum() + self.conv(x.view(1, -1)).sum()

    model = Pooled()
    train = trainer_of(model)

    def step(number):
        model.kept = 2 + number // 50
        train(5 + number % 7)

    def by_hand(rows, kept):
        return forward_flops(2 * rows + 3 * kept + 3, 1) + 4 * 3 * (rows * WIDTH - 2)

    assert counts(step) == [by_hand(5 + n % 7, 2 + n // 50) for n in range(LONG)]


def test_attention_follows_its_mask():
    query = torch.ones(1, 2, 16, 8)

    def step(number):
        mask = (torch.arange(16) <= number % 16).expand(16, 16)
        functional.scaled_dot_product_attention(query, query, query, mask)

    assert counts(step, 40) == [4 * 2 * 8 * 16 * (n % 16 + 1) for n in range(40)]


def test_attention_in_training_follows_masks_and_flags_that_come_late():
    class Attends(nn.Module):
        causal, mask = False, None

        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

        def forward(self, x):
            for layer, causal in zip(self.layers, (False, self.causal), strict=True):
                query = layer(x)[None, None]
                x = functional.scaled_dot_product_attention(query, query, query, self.mask, is_causal=causal)[0, 0]
            return x

    model, by_hand = Attends(), []
    train = trainer_of(model)

    def step(number):
        rows = 8 + number % 3
        model.causal = number >= 50
        model.mask = (torch.arange(rows) < 3).expand(rows, rows) if number in (30, 40, 41) else None
        pairs = (
            2 * 3 * rows if model.mask is not None else rows**2 + (rows * (rows + 1) // 2 if model.causal else rows**2)
        )
        by_hand.append(training_flops(rows, 2) + 12 * WIDTH * pairs)
        train(rows)

    assert counts(step) == by_hand


def llama(**settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes, **settings))


def lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama(), LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def checkpointed_llama():
    model = llama(use_cache=False)
    model.gradient_checkpointing_enable()
    return model


def experts():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return MixtralForCausalLM(MixtralConfig(vocab_size=64, num_key_value_heads=2, num_local_experts=4, **sizes))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(64, 16), nn.Conv1d(16, 16, 3, padding=1, groups=2)
        self.lstm, self.block = nn.LSTM(16, 16), nn.TransformerEncoderLayer(16, 2, 32)

    def forward(self, input_ids):
        return [self.block(self.lstm(self.conv(self.embed(input_ids).mT).mT)[0])]


@pytest.mark.parametrize("make", [llama, lora, checkpointed_llama, experts, Mixed])
def test_it_agrees_with_a_recording_that_runs_beside_it(make, tmp_path):
    model = make().train()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(length):
        model(input_ids=torch.randint(64, (2, length)))[0].sum().backward()
        optimizer.step()

    with Meter() as meter, torchflops.record(tmp_path / "run.parquet", skip=14, steps=4):
        for length in [12] * 15 + [9, 7, 12, 12]:
            step(length)
            meter.step()
    recorded = torchflops.analyze(tmp_path / "run.parquet").by("step").dropna(subset="step")
    assert list(meter.history.model_flops[14:18]) == list(recorded.model_flops)
    assert list(meter.history.tokens[14:18]) == [24, 18, 14, 24]


def test_decoding_is_named_and_grows():
    model = llama().eval()
    with Meter() as meter, torch.no_grad():
        output = model(input_ids=torch.ones(1, 6, dtype=torch.long))
        for _ in range(30):
            meter.step()
            output = model(input_ids=torch.ones(1, 1, dtype=torch.long), past_key_values=output.past_key_values)
    decoded = meter.history[1:]
    assert set(decoded.stage) == {"decode"} and set(decoded.model_flops.diff().dropna()) == {2 * 4 * 32}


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


COMPILED = """
import json, sys, torch, torchflops
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(32, 32), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        return checkpoint(lambda x: self.down(self.up(x).tanh()).tanh(), self.first(x), use_reentrant=False)

def run(meter):
    torch._dynamo.reset()
    counters.clear()
    model = torch.compile(Model())
    optimizer = torch.optim.SGD(model.parameters())
    for number in range(60):
        model(torch.ones(8 if number < 25 else 5 + number // 50, 32)).sum().backward()
        optimizer.step()
        meter and meter.step()
    return counters["stats"]["unique_graphs"]

with torchflops.Meter() as meter:
    graphs = run(meter)
print(json.dumps([graphs, run(None), meter.history.model_flops.tolist()]))
"""


def test_compiled_code_counts_and_compiles_as_it_would():
    graphs, unmetered, found = json.loads(run_python(script(COMPILED)).stdout)
    assert graphs == unmetered
    assert found == [rows * (4 * 32 * 32 + 12 * 32 * 48) for rows in [8] * 25 + [5] * 25 + [6] * 10]


JOB = """
import json, os, sys, torch, torchflops
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
rank, found = dist.get_rank(), {}
for kind in ("ddp", "fsdp"):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for each in (*model, model):
            fully_shard(each, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters())
    with torchflops.Meter(mfu_peak=1) as meter:
        for number in range(20):
            model(torch.ones(4 + rank, 32)).sum().backward()
            optimizer.step()
            reading = meter.step(tokens=4 + rank)
        found[kind] = sorted(set(meter.history.model_flops.tolist())), reading, meter.across_ranks()
with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
    json.dump(found, file)
dist.destroy_process_group()
"""


def test_each_rank_has_its_own_reading_and_may_ask_for_the_jobs(tmp_path):
    run_python(*TORCHRUN[1:], script(JOB), tmp_path)
    for rank in range(2):
        for flops, own, job in json.loads((tmp_path / f"{rank}.json").read_text()).values():
            assert flops == [training_flops(4 + rank, 2)] and (own["rank"], own["world_size"]) == (rank, 2)
            assert 0 < own["own_us"] < own["step_us"] <= job["step_us"] * 1.000001
            assert (job["step"], job["model_flops"], job["tokens"]) == (19, training_flops(9, 2), 9)
            assert job["mfu_pct"] == pytest.approx(100 * job["tflops"] / 2)
