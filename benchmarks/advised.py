"""Programs with something to gain. Each gives its step, with or without the change that a finding advises."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.append(str(Path(__file__).parents[1] / "examples"))
CASES = {}


def case(kind, **variants):
    def register(function):
        for name, arguments in (variants or {function.__name__: ()}).items():
            CASES[name] = kind, partial(function, *arguments)
        return function

    return register


def rand(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def training(model, loss_of, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step():
        loss_of().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def autocast():
    return torch.autocast("cuda", torch.bfloat16)


@case("fp32_on_cuda_cores")
def fp32(applied):
    model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda()
    x = rand(8192, 1024, dtype=torch.float32)

    def step():
        torch.set_float32_matmul_precision("high" if applied else "highest")
        model(x).sum().backward()

    return step


@case("misaligned")
def odd_vocabulary(applied):
    x, weight = rand(8192, 768), rand(50304 if applied else 50257, 768)
    return lambda: F.linear(x, weight)


def attention(backend, shape, causal):
    """With `causal=None`, a mask hides some keys."""
    mask = rand(shape[0], 1, 1, shape[2]) > -1 if causal is None else None
    q, k, v = (rand(*shape).requires_grad_() for _ in range(3))
    gradient = rand(*shape)

    def step():
        with sdpa_kernel(backend):
            torch.autograd.grad(
                F.scaled_dot_product_attention(q, k, v, mask, is_causal=bool(causal)), (q, k, v), gradient
            )

    return step


@case("math_attention")
def math_attention(applied):
    return attention(SDPBackend.FLASH_ATTENTION if applied else SDPBackend.MATH, (4, 16, 2048, 128), False)


@case(
    "slow_attention",
    flash_128=(SDPBackend.FLASH_ATTENTION, (4, 16, 4096, 128), True),
    flash_64=(SDPBackend.FLASH_ATTENTION, (16, 16, 2048, 64), False),
    efficient_128=(SDPBackend.EFFICIENT_ATTENTION, (8, 16, 2048, 128), True),
    efficient_masked=(SDPBackend.EFFICIENT_ATTENTION, (32, 12, 1024, 64), None),
)
def slow_attention(backend, shape, causal, applied):
    return attention(SDPBackend.CUDNN_ATTENTION if applied else backend, shape, causal)


@case("layout_transposes")
def channels_first(applied):
    layout = torch.channels_last if applied else torch.contiguous_format
    model = nn.Sequential(*(nn.Conv2d(128, 128, 3, padding=1, bias=False) for _ in range(4)))
    model, x = model.to("cuda", torch.bfloat16, memory_format=layout), rand(128, 128, 56, 56).to(memory_format=layout)
    return lambda: model(x)


@case("idle")
def small_layers(applied):
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(100))).cuda().bfloat16(), rand(64, 256)
    step = torch.no_grad()(lambda: model(x))
    if not applied:
        return step
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda: (graph.replay(), step)  # `step` keeps the graph's tensors alive


@case("unfused_chains")
def example(applied):
    import train

    return train.training_step(train.options(["--compile"] * applied))


@case("idle", llama_2=(2, "reduce-overhead"))
@case("unfused_chains", llama=(8, None), llama_32=(32, None))
def llama(batch, mode, applied):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 8192, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4}
    config = LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=4, use_cache=False)
    model, tokens = LlamaForCausalLM(config).to("cuda", torch.bfloat16), torch.randint(8192, (batch, 1024)).cuda()
    model = torch.compile(model, mode=mode) if applied else model
    return training(model, lambda: model(input_ids=tokens, labels=tokens).loss)


@case("unfused_chains", bert=("BertConfig",), gpt2=("GPT2Config",))
def encoder(config, applied):
    import transformers

    model = transformers.AutoModel.from_config(getattr(transformers, config)(num_hidden_layers=4, use_cache=False))
    model, tokens = model.cuda().train(), torch.randint(8192, (64, 512)).cuda()
    model = torch.compile(model) if applied else model
    return training(model, autocast()(lambda: model(input_ids=tokens).last_hidden_state[:, 0].mean()))


@case(
    "unfused_chains",
    vit=("vit_base_patch16_224", {"depth": 4}),
    resnet=("resnet26", {}),
    convnext=("convnext_atto", {}),
    mixer=("mixer_s16_224", {}),
)
def vision(name, options, applied):
    import timm

    model = timm.create_model(name, **options).to("cuda", memory_format=torch.channels_last)
    x = rand(192, 3, 224, 224).to(memory_format=torch.channels_last)
    model = torch.compile(model) if applied else model
    return training(model, autocast()(lambda: model(x).float().mean()))


@case("unfused_loss", loss_autocast=(32768, True), loss_bf16=(128256, False))
def large_loss(vocabulary, mixed, applied):
    head, x = nn.Linear(1024, vocabulary, bias=False).cuda().bfloat16(), rand(8192, 1024).requires_grad_()
    labels = torch.randint(vocabulary, (8192,), device="cuda")
    loss = torch.compile(lambda *given: F.cross_entropy(*given)) if applied else F.cross_entropy
    return training(head, torch.autocast("cuda", torch.bfloat16, mixed)(lambda: loss(head(x), labels)))


@case("unfused_optimizer", adamw=("AdamW", {}), sgd=("SGD", {"momentum": 0.9, "weight_decay": 0.01}))
def optimizer(name, options, applied):
    model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(6))).cuda()
    x, update = rand(64, 8192), getattr(torch.optim, name)(model.parameters(), 1e-5, fused=applied or None, **options)
    return training(model, autocast()(lambda: model(x).float().mean()), update)


@case("casts_and_copies")
def autocast_weights(applied):
    model, x = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(6))).cuda(), rand(512, 8192)
    model = model.bfloat16() if applied else model
    return torch.no_grad()(autocast()(lambda: model(x)))


@case("casts_and_copies")
def needless_contiguous(applied):
    x, weight = rand(4096, 32768), rand(4096, 1024)
    return lambda: (x.t() if applied else x.t().contiguous()) @ weight


@case("below_bandwidth")
def crossed_layouts(applied):
    a, b = rand(16384, 8192), rand(16384, 8192) if applied else rand(8192, 16384).t()
    return lambda: a + b


@case("clock_held_down")
def power_limit(applied):
    """The limit is not ours to raise, but zeros draw too little power to reach it."""
    a, b = (rand(8192, 8192) * (not applied) for _ in range(2))
    return lambda: [a @ b for _ in range(80)]


@case("host_wait")
def item_in_the_loop(applied):
    small = nn.Sequential(*(nn.Linear(256, 256) for _ in range(150))).cuda().bfloat16()
    x, a = rand(64, 256), rand(8192, 8192)

    @torch.no_grad()
    def step():
        small(x)
        total = sum((a * a).sum() for _ in range(40))
        return total if applied else total.item()

    return step
