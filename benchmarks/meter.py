"""What a meter costs. Two processes take turns at the same steps, and each has the meter for half of the time.

python benchmarks/meter.py [STEPS]
"""

import itertools
import multiprocessing
import statistics
import sys
import time
from contextlib import nullcontext

import torch
from recording import training_step
from torch.utils.flop_counter import FlopCounterMode

import torchflops

ON_GPU = torch.cuda.is_available()
STEPS = int(sys.argv[1]) if sys.argv[1:] else 300
WARM_UP, TURN = 12, 3


def llama_step(batch, lengths):
    from transformers import LlamaConfig, LlamaForCausalLM

    width, device, dtype = 1024, "cuda", torch.bfloat16
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8 * width, use_cache=False, **sizes)).to(device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    batches = itertools.cycle([torch.randint(8 * width, (batch, length), device=device) for length in lengths])
    # cuDNN plans its attention anew for each length, which would take far longer than the step.
    torch.backends.cuda.enable_cudnn_sdp(len(lengths) == 1)

    def step():
        model(input_ids=(tokens := next(batches)), labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


CASES = {
    "steady, GPU-bound": lambda: llama_step(32, [1024]),
    "steady, launch-bound": lambda: llama_step(1, [512]),
    "new shapes, launch-bound": lambda: llama_step(1, range(256, 256 + WARM_UP + STEPS)),
}
if not ON_GPU:
    CASES = {"49 tiny modules": training_step}


def player(orders):
    torch.set_num_threads(1)
    while case := orders.recv():
        step = CASES[case]()
        while (tool := orders.recv()) is not None:
            with torchflops.Meter() if tool == "meter" else nullcontext() as meter:
                while steps := orders.recv():
                    start = time.perf_counter()
                    for _ in range(steps):
                        with FlopCounterMode(display=False) if tool == "FlopCounterMode" else nullcontext():
                            step()
                        if meter:
                            meter.step()
                    if ON_GPU:
                        torch.cuda.synchronize()
                    orders.send(time.perf_counter() - start)
            assert not meter or meter.history.model_flops.notna().all()
            orders.send("done")


def turns(players, tools, steps):
    """Each player's seconds for each turn."""
    for each, tool in zip(players, tools, strict=True):
        each.send(tool)
    times = [[each.send(turn) or each.recv() for each in players] for turn in [WARM_UP] + [TURN] * (steps // TURN)]
    for each in players:
        each.send(0)
        each.recv()
    return times[1:]


def compare(players, case, tool, steps):
    pairs = turns(players, (tool, ""), steps), turns(players[::-1], (tool, ""), steps)
    median = statistics.geometric_mean(statistics.median(own / plain for own, plain in each) for each in pairs)
    total = statistics.geometric_mean(sum(own for own, _ in each) / sum(plain for _, plain in each) for each in pairs)
    plain_ms = 1000 * statistics.median(plain for each in pairs for _, plain in each) / TURN
    print(
        f"{case:26} {plain_ms:6.2f} ms  {tool or 'nothing':16} median {median - 1:+.1%}, in all {total - 1:+.1%}",
        flush=True,
    )


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    players, their_ends = zip(context.Pipe(), context.Pipe(), strict=True)
    for end in their_ends:
        context.Process(target=player, args=(end,), daemon=True).start()
    for case in CASES:
        for each in players:
            each.send(case)
        if "new shapes" in case:  # so that the libraries know every shape, and only the meter does not
            turns(players, ("", ""), STEPS)
        compare(players, case, "meter", STEPS)
        if "new shapes" in case:
            compare(players, case, "FlopCounterMode", 4 * TURN)
        for each in players:
            each.send(None)
    for each in players:
        each.send(None)
