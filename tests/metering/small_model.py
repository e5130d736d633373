"""A model whose FLOPs are easy to count by hand."""

import pandas as pd
import torch
from torch import nn

from torchflops import Meter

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
