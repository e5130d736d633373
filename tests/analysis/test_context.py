import threading
from contextlib import ExitStack

import torch
from support import flops_by, product
from torch import nn


def test_each_of_many_threads_gets_its_own_backward_pass(recorded):
    models = nn.ModuleList(nn.Linear(1, size, bias=False) for size in range(1, 21))

    def work():
        for model in models:
            thread = threading.Thread(target=lambda model=model: model(torch.ones(1, 1)).sum().backward())
            thread.start(), thread.join()

    assert flops_by(recorded(work), "module") == {str(index): 4 * (index + 1) for index in range(20)}


def test_deeply_nested_labels_each_hold_what_is_inside_them(recorded):
    def work():
        with ExitStack() as labels:
            for depth in range(300):
                labels.enter_context(torch.profiler.record_function(f"level {depth}"))
                product()

    report = recorded(work)
    assert (
        set(flops_by(report, "label").values()) == {240} and report.by("op", label="level 100").flops.sum() == 200 * 240
    )
