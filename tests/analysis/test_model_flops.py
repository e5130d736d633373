"""MFU's numerator, and the stage of each step."""

import copy
import json

import pytest
import torch
from support import ROOT, run, run_python, script, since_torch_2_9
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import torchflops

X, PRODUCT = randn(16, 16), 2 * 16**3


def steps_of(path="run.parquet"):
    return torchflops.analyze(path).by("step").dropna(subset="step")


def layers(number=2):
    return nn.Sequential(*(part for _ in range(number) for part in (nn.Linear(16, 16, bias=False), nn.Tanh())))


def update(optimizer, loss):
    loss.sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@since_torch_2_9
def test_an_optimizers_products_are_in_hfu_only_and_clipping_is_its_phase():
    model = layers(1)
    optimizer = torch.optim.Muon(model.parameters())
    with torchflops.record("run.parquet"):
        model(X).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert steps_of()[["model_flops", "flops"]].values.tolist() == [[2 * PRODUCT, (2 + 15) * PRODUCT]]
    launches = torchflops.analyze("run.parquet").by("launch")
    assert set(launches[launches.op.str.contains("norm")].phase) == {"optimizer"}


@since_torch_2_9
def test_an_optimizer_inside_a_compiled_step_is_still_the_optimizer():
    model = layers(1)
    optimizer = torch.optim.Muon(model.parameters())
    step = torch.compile(lambda: update(optimizer, model(X)), backend="aot_eager")
    step()
    with torchflops.record("run.parquet"):
        for _ in range(3):
            step()
    assert steps_of().model_flops.tolist()[:2] == [2 * PRODUCT] * 2


def test_a_closure_inside_the_optimizer_is_the_model():
    weight, calls = randn(16, 16, requires_grad=True), []
    optimizer = torch.optim.LBFGS([weight], max_iter=3)

    def closure():
        optimizer.zero_grad()
        calls.append((X @ weight).square().sum())
        calls[-1].backward()
        return calls[-1]

    with torchflops.record("run.parquet"):
        optimizer.step(closure)
    assert (
        steps_of().model_flops.tolist() == [2 * PRODUCT * len(calls)]
        and steps_of().flops[0] > steps_of().model_flops[0]
    )


def by_hand(x, weights):
    for weight in weights:
        scores = (x @ weight).tanh()
        x = torch.bmm(torch.bmm(scores[None], scores.T[None]).softmax(-1), scores[None])[0].tanh()
    return x


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("kind", ["linear", "frozen", "unfused attention", "convolution"])
def test_compiled_recomputation_is_told_from_gradients_of_the_same_shape(kind, checkpointed):
    weights, x = [randn(16, 16, requires_grad=True) for _ in range(2)], randn(16, 16, requires_grad=True)
    model, products = {
        "linear": (layers(), 6),
        "frozen": (layers().requires_grad_(False), 4),
        "unfused attention": (lambda x: by_hand(x, weights), 18),
        "convolution": (nn.Sequential(nn.Conv1d(16, 16, 1), nn.Tanh()), 3),
    }[kind]
    torch.compiler.reset()
    forward = (lambda x: checkpoint(model, x, use_reentrant=False)) if checkpointed else model
    forward = torch.compile(forward, backend="aot_eager")
    forward(x).sum().backward()
    with torchflops.record("run.parquet") as recording:
        forward(x).sum().backward()
        recording.step()
    step = steps_of().iloc[0]
    assert step.model_flops == products * PRODUCT and (step.flops > step.model_flops) == checkpointed


@pytest.mark.parametrize("evaluated", ["in eval mode", "as it is", "a copy", "with the teacher", "with gradients"])
def test_an_evaluation_has_steps_of_its_own_and_a_teacher_has_none(evaluated):
    model, teacher = layers(), layers(1).eval()
    optimizer, other = torch.optim.SGD(model.parameters()), copy.deepcopy(model)
    with torchflops.record("run.parquet", skip=2, steps=3):
        for step in range(6):
            for _ in range(2 * (step == 3)):
                with torch.set_grad_enabled(evaluated == "with gradients"):
                    (other if evaluated == "a copy" else model).train(evaluated in ("as it is", "a copy"))(X)
                    teacher(X) if evaluated == "with the teacher" else torch.mm(X, X)
            with torch.no_grad():
                target = teacher(X)
            update(optimizer, model.train()(X) - target)
    assert steps_of()[["step", "stage", "model_flops"]].values.tolist() == [
        [2, "train", 6 * PRODUCT],
        [5, "eval", 3 * PRODUCT],
        [6, "eval", 3 * PRODUCT],
        [3, "train", 6 * PRODUCT],
        [4, "train", 6 * PRODUCT],
    ]
    stages = torchflops.analyze("run.parquet").summary["stages"]
    assert [(each["stage"], each["count"]) for each in stages] == [("train", 3), ("eval", 2)]


@pytest.mark.parametrize("stock", [False, True])
def test_an_evaluation_inside_a_step_that_the_user_marked_is_no_model_work(stock):
    model = layers()
    optimizer = torch.optim.SGD(model.parameters())
    schedule = torch.profiler.schedule(wait=0, warmup=0, active=3)
    with (
        torch.profiler.profile(record_shapes=True, schedule=schedule)
        if stock
        else torchflops.record("run.parquet") as recording
    ):
        for step in range(2):
            update(optimizer, model.train()(X))
            with torch.no_grad():
                for _ in range(step):
                    model.eval()(X)
            recording.step()
    steps = steps_of(recording if stock else "run.parquet")
    assert (steps[["model_flops", "flops"]] // PRODUCT).values.tolist() == [[5, 5], [5, 7]]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_prefill_and_decode_are_reported_apart(attention):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2, attn_implementation=attention)
    ).eval()
    with torchflops.record("run.parquet"):
        for _ in range(2):
            model.generate(torch.ones(1, 200, dtype=torch.long), min_new_tokens=3, max_new_tokens=3)
    assert steps_of().stage.tolist() == ["prefill", "decode", "decode"] * 2
    printed = run("analyze", "run.parquet", "--mfu-peak", 1).stdout
    assert "4 decode, with " in printed and "2 prefill, with 9" in printed and printed.count(" MFU  ") == 2


def test_each_generation_of_an_encoder_and_decoder_begins_with_its_encoder():
    from transformers import T5Config, T5ForConditionalGeneration

    model = T5ForConditionalGeneration(T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2))
    with torchflops.record("run.parquet"):
        for _ in range(2):
            model.eval().generate(
                torch.ones(1, 30, dtype=torch.long), max_new_tokens=3, min_new_tokens=3, decoder_start_token_id=0
            )
    steps = steps_of()
    assert (
        steps.stage.tolist() == ["prefill", "decode", "decode"] * 2
        and steps.flops[:3].tolist() == steps.flops[3:].tolist()
    )


def test_work_without_gradients_inside_a_training_call_counts_in_whichever_steps_do_it():
    class Routed(nn.Linear):
        def forward(self, x, extra):
            if extra:
                with torch.no_grad():
                    x = x @ X
            return super().forward(x)

    model = Routed(16, 16)
    optimizer = torch.optim.SGD(model.parameters())
    with torchflops.record("run.parquet"):
        for step in range(4):
            update(optimizer, model(X, step % 2))
    assert steps_of().model_flops.tolist() == [2 * PRODUCT, 3 * PRODUCT] * 2


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(("frozen", "products"), [(False, 8), (True, 6)])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_square_products_that_lack_a_gradient_are_not_counted_again(checkpointed, frozen, products, backend):
    weights, x = [randn(16, 16, requires_grad=not frozen) for _ in range(3)], randn(16, 16, requires_grad=frozen)

    def block(x):
        for weight in weights:
            x = (x @ weight).sin()
        return x

    torch._dynamo.reset()
    call = torch.compile(
        lambda x: checkpoint(block, x, use_reentrant=False) if checkpointed else block(x), backend=backend
    )
    call(x).sum().backward()
    with torchflops.record("run.parquet") as recording:
        call(x).sum().backward()
        recording.step()
    assert steps_of().model_flops.tolist() == [products * PRODUCT]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_work_without_gradients_counts_once(reentrant):
    class Quantised(nn.Linear):
        book = randn(48, 16)

        def block(self, x):
            with torch.no_grad():
                nearest = (x @ self.book.T).argmax(-1)
            return super().forward(x + self.book[nearest]).sin()

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant)

    model, x = Quantised(16, 16), randn(16, 16, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters())
    with torchflops.record("run.parquet"):
        update(optimizer, model(x))
    with torchflops.Meter() as meter:
        for _ in range(20):
            update(optimizer, model(x))
            meter.step()
    assert {*steps_of().model_flops, *meter.history.model_flops} == {(3 + 3) * PRODUCT}


def test_a_model_without_weights_has_steps_and_a_loss_has_none():
    program = """
        import torch
        class Attention(torch.nn.Module):
            def forward(self, x):
                return x @ x.T
        model, loss, x = Attention(), torch.nn.MSELoss(), torch.ones(16, 16)
        for _ in range(6):
            loss(model(x), x), loss(x, x)
    """
    run("record", "-o", "run.parquet", "--skip", 2, "--steps", 2, script(program))
    assert steps_of()[["step", "flops"]].values.tolist() == [[2, PRODUCT], [3, PRODUCT]]


def test_fsdp2_keeps_the_backwards_module_and_gloo_is_communication():
    program = """
        import torch, torchflops
        from torch import nn
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        model = nn.Sequential(fully_shard(nn.Sequential(nn.ReLU(), nn.Linear(16, 16))))
        with torchflops.record("run.parquet"):
            fully_shard(model)(torch.ones(16, 16)).sum().backward()
            torch.distributed.all_reduce(torch.ones(1000))
    """
    run_python(script(program))
    report = torchflops.analyze("run.parquet")
    assert report.by("module").set_index("module").backward_flops["0.1"] == PRODUCT
    assert report.by("rank").communication_us[0] > 0


@pytest.mark.parametrize("name", ["trainer", "lightning", "sliding_window", "growing_cache", "compiled_generate"])
def test_the_benchmarks_programs_match_their_own_counts(name):
    done = run("record", "-o", "run.parquet", "--skip", 20, "--steps", 4, ROOT / "benchmarks/programs.py", name)
    steps, flops = steps_of().query("stage != 'eval'"), json.loads(done.stdout.splitlines()[-1])["flops"]
    assert (
        steps.model_flops.tolist() == pytest.approx(flops[20:24], rel=1e-3) and steps.unprofiled_step_us.notna().all()
    )
