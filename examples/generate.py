"""Generates tokens from the GPT of train.py, with a key-value cache. It knows nothing of torchflops."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from train import GPT, options


def generation_step(args):
    """Reads a prompt, and returns the function that adds one token."""
    model = GPT(args.layers, args.width, args.vocabulary).to(args.device, torch.bfloat16).requires_grad_(False)
    caches = [[] for _ in model.blocks]
    tokens = torch.randint(args.vocabulary, (args.batch, args.length), device=args.device)

    @sdpa_kernel(SDPBackend.FLASH_ATTENTION)  # cuDNN would plan anew for each length
    def step():
        nonlocal tokens
        tokens = model(tokens, caches)[:, -1:].argmax(-1)
        return tokens

    step()
    return step


if __name__ == "__main__":
    args = options()
    step = generation_step(args)
    print(torch.cat([step() for _ in range(args.steps)], 1)[0, :10].tolist())
