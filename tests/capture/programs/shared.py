import os

import torch
from torch._dynamo.utils import counters

LENGTH, BATCH = 16, 2


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, attention_dropout=0.1, use_cache=False))


def tokens(rows=BATCH):
    return torch.randint(64, (rows, LENGTH))


def report(losses, rank=0):
    """In one write, so that ranks do not mix their lines."""
    graphs = counters["stats"]["unique_graphs"]
    os.write(1, f"rank {rank}: {graphs} graphs, losses {[float(each).hex() for each in losses]}\n".encode())
