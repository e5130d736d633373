"""What a meter costs, beside the same steps without one. They take turns in one process.

python benchmarks/meter.py [TURNS]
"""

import itertools
import statistics
import sys
import time
from contextlib import nullcontext

import torch
from recording import training_step
from torch.utils.flop_counter import FlopCounterMode

import torchflops

TURNS, WARM_UP, TIMED = int(sys.argv[1]) if sys.argv[1:] else 20, 12, 12


def llama_step(batch, lengths):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8192, use_cache=False, **sizes)).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    batches = itertools.cycle([torch.randint(8192, (batch, length), device="cuda") for length in lengths])

    def step():
        model(input_ids=(tokens := next(batches)), labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds_a_step(step, tool):
    """Each turn has a new meter, which knows no shape. Its first steps learn whether the count can be reused."""
    with torchflops.Meter() if tool == "meter" else nullcontext() as meter:
        times = []
        for steps in (WARM_UP, TIMED):
            start = time.perf_counter()
            for _ in range(steps):
                with FlopCounterMode(display=False) if tool == "FlopCounterMode" else nullcontext():
                    step()
                if meter:
                    meter.step()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / steps)
    assert not meter or meter.history.model_flops.notna().all()
    return times[-1]


def compare(title, step, tool="meter", turns=TURNS):
    seconds_a_step(step, tool)
    times = [seconds_a_step(step, tool if turn % 2 else None) for turn in range(2 * turns + 1)]
    plain = times[::2]
    costs = [
        200 * own / (before + after) - 100 for before, own, after in zip(plain, times[1::2], plain[1:], strict=False)
    ]
    low, median, high = statistics.quantiles(costs)
    print(
        f"{title:28} {1000 * statistics.median(plain):6.2f} ms  {tool} {median:+.1f}% (quartiles {low:+.1f} to {high:+.1f})",
        flush=True,
    )


if torch.cuda.is_available():
    print(torch.cuda.get_device_name())
    compare("steady, GPU-bound", llama_step(8, [1024]), turns=max(TURNS // 3, 2))
    compare("steady, launch-bound", llama_step(1, [512]))
    changing = llama_step(1, range(256, 256 + 8 * (WARM_UP + TIMED), 8))
    compare("new shapes, launch-bound", changing)
    compare("new shapes, launch-bound", changing, "FlopCounterMode", turns=2)
else:
    compare("49 tiny modules on a CPU", training_step(), turns=10 * TURNS)
