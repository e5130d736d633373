"""On a GPU: how much of real models' matmul, convolution and attention time has FLOPs and a known unit.

python benchmarks/models.py [NAME...]     needs transformers, timm and torchvision; the weights are random
python benchmarks/models.py --run NAME    the program that is recorded
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import torchflops


def training(model, loss, dtype=torch.bfloat16):
    optimizer = torch.optim.SGD(model.cuda().parameters(), lr=1e-6)

    def step():
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def vision(model, dtype=torch.bfloat16, shape=(16, 3, 224, 224), **compiling):
    images, call = torch.randn(shape, device="cuda"), torch.compile(model, **compiling) if compiling else model
    return training(model, lambda: call(images).float().square().mean(), dtype)


def language(kind, auto, **sizes):
    import transformers

    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **sizes))
    tokens = torch.randint(1000, (4, 256), device="cuda")
    return training(model, lambda: model(input_ids=tokens, labels=tokens).loss)


def from_timm(name, **options):
    import timm

    return timm.create_model(name, **options)


def from_torchvision(name):
    import torchvision

    return torchvision.models.get_model(name)


SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
MODELS = {
    "t5": lambda: language("t5", "AutoModelForSeq2SeqLM", decoder_start_token_id=0),
    "mixtral": lambda: language("mixtral", "AutoModelForCausalLM", **SMALL),
    "gemma2": lambda: language("gemma2", "AutoModelForCausalLM", vocab_size=32000, sliding_window=128, **SMALL),
    "swin": lambda: vision(from_timm("swin_tiny_patch4_window7_224")),
    "convnext": lambda: vision(from_timm("convnext_tiny"), torch.float16),
    "efficientnet": lambda: vision(from_torchvision("efficientnet_b0"), None),
    "r2plus1d": lambda: vision(from_torchvision("r2plus1d_18"), shape=(4, 3, 8, 112, 112)),
    "vit-cuda-graphs": lambda: vision(from_timm("vit_small_patch16_224", depth=3), mode="reduce-overhead"),
}


def coverage(name, trace):
    command = [sys.executable, "-m", "torchflops", "record", "--quiet", "--skip", "4", "--steps", "1", "-o", trace]
    subprocess.run([*command, __file__, "--run", name], check=True)
    report = torchflops.analyze(trace)
    launches = report.by("launch")
    dense = launches[launches.category.isin(["matmul", "convolution", "attention"])]
    arithmetic = dense[dense.flops.isna() | (dense.flops > 0) | (dense.unit == "unknown")]  # all but the known helpers
    known = arithmetic[(arithmetic.flops.fillna(0) > 0) & (arithmetic.unit != "unknown")]
    share = 100 * known.duration_us.sum() / arithmetic.duration_us.sum()
    print(
        f"{name}: {share:.2f}% of {len(arithmetic)} kernels; {report.summary['coverage']['counted_pct']:.2f}% "
        "of all GPU time counted"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        step = MODELS[sys.argv[2]]()
        for _ in range(int(sys.argv[3]) if sys.argv[3:] else 5):
            step()
    else:
        with tempfile.TemporaryDirectory() as folder:
            for name in sys.argv[1:] or MODELS:
                coverage(name, str(Path(folder, f"{name}.parquet")))
