"""Real models, torch.compile and jobs."""

import json

import pytest
import torch
from small_model import training_flops
from support import TORCHRUN, run_python, script
from torch import nn

import torchflops
from torchflops import Meter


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
