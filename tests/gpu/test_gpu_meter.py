"""A meter on a GPU: what it counts there, and that nothing waits for it."""

import time

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import torchflops

pytestmark = pytest.mark.gpu
WIDTH, STEPS = 256, 30
LAYER = 2 * 64 * WIDTH**2
BF16 = {"device": "cuda", "dtype": torch.bfloat16}


def counts(step, steps=STEPS):
    with torchflops.Meter() as meter:
        for number in range(steps):
            step(number)
            meter.step()
    print(meter.history.mfu_withheld.unique())
    return [None if pd.isna(each) else each for each in meter.history.model_flops]


def training(model, **options):
    optimizer, x = torch.optim.Adam(model.parameters(), capturable=True, **options), torch.ones(64, WIDTH, **BF16)

    def step(_=None):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return step


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)).to(**BF16)


def test_steps_take_the_gpus_time_and_the_host_runs_ahead():
    layer, x = nn.Linear(8192, 8192, bias=False, **BF16), torch.ones(8192, 8192, **BF16)
    mask = torch.ones(3, 5, device="cuda")
    with torch.no_grad(), torchflops.Meter() as meter:
        layer(x), meter.step(tokens=mask), torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        torch.cuda.set_sync_debug_mode("error")
        try:
            start = time.perf_counter()
            readings = [(layer(x), meter.step(tokens=mask))[1] for _ in range(STEPS)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert time.perf_counter() - start < 0.9 and readings[-1].get("step", 0) == 0
    steps = meter.history
    assert list(steps.step) == list(range(STEPS + 1)) and set(steps.tokens) == {15}
    assert set(steps.model_flops) == {2 * 8192**3} and steps.step_us[1] > 9e5
    assert steps.mfu_pct.isna().all() or 0 < steps.mfu_pct.max() < 100


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_counts_once_and_follows_its_mask(backend):
    class Attends(nn.Sequential):
        def forward(self, x, mask):
            q = self[0](x).view(1, 256, 4, 64).transpose(1, 2)
            with sdpa_kernel(getattr(SDPBackend, backend)):
                return F.scaled_dot_product_attention(q, q, q, mask)

    model, x = Attends(nn.Linear(WIDTH, WIDTH, **BF16)), torch.randn(256, WIDTH, **BF16)
    kept = [256 if backend == "FLASH_ATTENTION" or number % 13 > 1 else 64 + number for number in range(STEPS)]

    def step(number):
        mask = (torch.arange(256, device="cuda") < kept[number]).expand(256, 256) if kept[number] < 256 else None
        model(x, mask).sum().backward()

    assert counts(step) == [8 * LAYER + 12 * 4 * 64 * 256 * each for each in kept]


def test_flex_attention_follows_its_block_mask():
    q, attend = torch.randn(1, 4, 512, 64, **BF16, requires_grad=True), torch.compile(flex_attention)
    limit = torch.tensor(0, device="cuda")

    def step(number):
        limit.fill_(100 + number)
        mask = create_block_mask(lambda b, h, i, j: j < limit, None, None, 512, 512)
        attend(q, q, q, block_mask=mask).sum().backward()

    assert counts(step, 4) == [12 * 4 * 64 * 512 * (100 + number) for number in range(4)]


def test_convolutions_and_checkpoints():
    class Model(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x.view(4, 16, 16, 16)), use_reentrant=False)

    model = Model(nn.Conv2d(16, 16, 3, padding=1), nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GELU()))
    assert counts(training(model.to(**BF16))) == [5 * 2 * 4 * 16**4 * 9] * STEPS


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_compiled_graphs_and_templates(mode):
    with torch._inductor.config.patch(max_autotune_gemm_backends="TRITON"):
        torch._dynamo.reset()
        assert counts(training(torch.compile(mlp(), mode=mode))) == [5 * LAYER] * STEPS


def test_a_whole_step_in_a_graph():
    step, graph, stream = training(mlp()), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def graphed(number):
        if number == 0:
            with torch.cuda.stream(stream):
                step()
            torch.cuda.synchronize()
            return
        if number == 1:
            with torch.cuda.graph(graph):
                step()
        for _ in range(1 + (number == 20)):
            graph.replay()

    assert counts(graphed) == [5 * LAYER * (1 + (number == 20)) for number in range(STEPS)]
    with torchflops.Meter() as late:
        graph.replay()
        late.step()
    assert pd.isna(late.history.model_flops[0]) and "captured before" in late.history.mfu_withheld[0]


def test_graphed_callables():
    model = mlp()

    def step(number, made=[]):  # noqa: B006
        if not made:
            made.append(training(torch.cuda.make_graphed_callables(model, (torch.ones(64, WIDTH, **BF16),))))
        made[0]()

    assert counts(step)[1:] == [5 * LAYER] * (STEPS - 1)


@pytest.mark.parametrize("kind", ["triton_work", "cublas_work"])
def test_work_below_any_operator(kind):
    pytest.importorskip("cupy" if kind == "cublas_work" else "triton")
    import unwrapped

    work = getattr(unwrapped, kind)()
    for each in work.values():
        each()
    known = [None if "unknown" in label or "declared" in label else int(label.split()[-1]) or None for label in work]
    assert counts(lambda number: list(work.values())[number % len(work)](), 3 * len(work)) == 3 * known


def test_trainer_logs_an_mfu():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=WIDTH, n_layer=1, n_head=4, vocab_size=512))
    data = [{"input_ids": each, "labels": each} for each in torch.randint(512, (512, 64))]
    arguments = transformers.TrainingArguments("out", max_steps=STEPS, logging_steps=10, bf16=True, report_to=[])
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[torchflops.TrainerMeter()])
    trainer.train()
    by_hand = 8 * (6 * 64 * (12 * WIDTH**2 + 512 * WIDTH) + 12 * WIDTH * 64 * 65 // 2)
    logs = trainer.state.log_history[:3]
    assert [each["model_flops"] for each in logs] == [by_hand] * 3 and all(0 < each["mfu_pct"] < 100 for each in logs)


def test_a_recording_runs_beside_it():
    step = training(mlp())
    with torchflops.Meter() as meter, torchflops.record("run.parquet", skip=14, steps=3):
        for _ in range(STEPS):
            step()
            meter.step()
    recorded = torchflops.analyze("run.parquet").by("step").dropna(subset="step")
    assert set(meter.history.model_flops) == set(recorded.model_flops) == {5 * LAYER}
