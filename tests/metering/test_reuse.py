"""Changes that come while a count is being reused."""

import pandas as pd
import pytest
import torch
from small_model import LAYERS, LONG, WIDTH, counts, forward_flops, mlp, trainer_of, training_flops
from torch import nn
from torch.nn import functional

from torchflops import TorchflopsWarning


@pytest.mark.parametrize("rows_of", [lambda n: 8, lambda n: 1 + n, lambda n: 3 if n % 25 == 24 else 8])
def test_shapes_may_change_at_any_step(rows_of):
    train = trainer_of(mlp())
    assert counts(lambda n: train(rows_of(n))) == [training_flops(rows_of(n)) for n in range(LONG)]


def test_the_number_of_accumulated_batches_may_change():
    model, batches = mlp(), [2 if n not in (30, 60) else n // 20 for n in range(LONG)]
    train = trainer_of(model)

    def step(number):
        for _ in range(batches[number] - 1):
            model(torch.ones(8, WIDTH)).sum().backward()
        train()

    assert counts(step) == [each * training_flops(8) for each in batches]


def test_freezing_a_layer_changes_the_count_at_once():
    model = mlp()
    train = trainer_of(model)

    def step(number):
        model[1].requires_grad_(number < 40)
        train()

    assert counts(step, 50) == [training_flops(8)] * 40 + [training_flops(8) - forward_flops(8, 1)] * 10


def test_a_hidden_change_gives_a_null_and_never_the_old_count():
    class Growing(nn.Sequential):
        depth = 2

        def forward(self, x):
            for layer in list(self)[: self.depth]:
                x = layer(x)
            return x

    model = Growing(*mlp())
    train = trainer_of(model)

    def step(number):
        model.depth = 2 if number < 40 else 3
        train()

    assert counts(step, 50) == [training_flops(8, 2)] * 40 + [None] + [training_flops(8, 3)] * 9


def test_products_of_the_programs_own_are_never_reused():
    class Sliced(nn.Linear):
        rows = 8

        def forward(self, x):
            return x[: self.rows] @ self.weight

    model = Sliced(WIDTH, WIDTH)
    train = trainer_of(model)

    def step(number):
        model.rows = 8 if number < 40 else 2
        train()

    assert counts(step, 50) == [training_flops(8, 1)] * 40 + [training_flops(2, 1)] * 10


def test_a_change_that_shows_nowhere_is_withdrawn():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    model = Model(nn.Conv1d(8, 8, 1))
    train = trainer_of(model)

    def step(number):
        model[0].stride = (1 if number < 40 else 2,)
        train()

    with pytest.warns(TorchflopsWarning, match="may be wrong"):
        found = counts(step, 130, output="steps.csv")
    assert list(pd.read_csv("steps.csv").model_flops.fillna(0)) == [each or 0 for each in found]
    assert all(each in (None, 4 * 8 * 8 * WIDTH // (1 if n < 40 else 2)) for n, each in enumerate(found))
    assert found[-1] == 2 * 8 * 8 * WIDTH


class TwoHeads(nn.Module):
    head, tokens_for_second = 0, 0

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, size) for size in (WIDTH, 2 * WIDTH))

    def forward(self, x):
        return [self.heads[0](x), self.heads[1](x[: self.tokens_for_second])][self.head]


def another_head(model):
    model.head = 1
    return forward_flops(8, 1) + 4 * forward_flops(model.tokens_for_second, 1)


def a_smaller_weight(model):
    model.heads[1].weight.data, model.heads[1].bias.data = torch.ones(WIDTH, WIDTH), torch.ones(WIDTH)
    return training_flops(8, 1) + forward_flops(model.tokens_for_second, 1)


def more_tokens(model):
    model.tokens_for_second = 5
    return training_flops(8, 1) + 2 * forward_flops(5, 1)


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("change", [another_head, a_smaller_weight, more_tokens])
def test_a_late_change_inside_the_model_leaves_no_old_count(change, tokens):
    model, changed = TwoHeads(), []
    model.tokens_for_second, train = tokens, trainer_of(model)
    found = counts(lambda number: (number == 30 and changed.append(change(model)), train()), 34)
    assert found[30] in (None, *changed) and found[31:] == changed * 3


def test_inference_is_always_counted_in_full():
    model = mlp()

    def step(number):
        with torch.no_grad():
            x = model(torch.ones(8, WIDTH))
            number % 20 == 19 and torch.addmm(x, x, model[0][0].weight)

    assert counts(step, 45) == [forward_flops(8, LAYERS + (n % 20 == 19)) for n in range(45)]


def test_a_batch_under_vmap_may_grow():
    model = mlp()
    step = lambda number: torch.vmap(model)(torch.ones(4 + number // 30, WIDTH)).sum().backward()  # noqa: E731
    assert counts(step, 35) == [training_flops(4 + n // 30) for n in range(35)]


def test_each_layer_follows_its_own_input():
    class Pooled(nn.Module):
        kept = 2

        def __init__(self):
            super().__init__()
            self.first, self.second, self.head, self.conv = *mlp(), nn.Conv1d(1, 1, 3)

        def forward(self, x):
            return self.head(self.second(self.first(x)[: self.kept]).sum(0)).sum() + self.conv(x.view(1, -1)).sum()

    model = Pooled()
    train = trainer_of(model)

    def step(number):
        model.kept = 2 + number // 50
        train(5 + number % 7)

    def by_hand(rows, kept):
        return forward_flops(2 * rows + 3 * kept + 3, 1) + 4 * 3 * (rows * WIDTH - 2)

    assert counts(step) == [by_hand(5 + n % 7, 2 + n // 50) for n in range(LONG)]


def test_attention_in_training_follows_masks_and_flags_that_come_late():
    class Attends(nn.Module):
        causal, mask = False, None

        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

        def forward(self, x):
            for layer, causal in zip(self.layers, (False, self.causal), strict=True):
                query = layer(x)[None, None]
                x = functional.scaled_dot_product_attention(query, query, query, self.mask, is_causal=causal)[0, 0]
            return x

    model, by_hand = Attends(), []
    train = trainer_of(model)

    def step(number):
        rows = 8 + number % 3
        model.causal = number >= 50
        model.mask = (torch.arange(rows) < 3).expand(rows, rows) if number in (30, 40, 41) else None
        pairs = (
            2 * 3 * rows if model.mask is not None else rows**2 + (rows * (rows + 1) // 2 if model.causal else rows**2)
        )
        by_hand.append(training_flops(rows, 2) + 12 * WIDTH * pairs)
        train(rows)

    assert counts(step) == by_hand


@pytest.mark.parametrize("parity", [0, 1])
def test_checks_do_not_keep_in_step_with_a_change_in_every_second_step(parity):
    class Sometimes(nn.Linear):
        extra = False

        def forward(self, x):
            if self.extra:
                with torch.no_grad():
                    x @ self.weight
            return super().forward(x)

    model = Sometimes(WIDTH, WIDTH)
    train = trainer_of(model)

    def step(number):
        model.extra = number >= 20 and number % 2 == parity
        train()

    found = counts(step, 140)[-2:]
    assert found[parity] == found[1 - parity] + forward_flops(8, 1)
