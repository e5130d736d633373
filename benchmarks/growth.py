"""Analysis time as threads multiply and labels nest. It should grow about as the number of events does."""

import tempfile
import threading
import time
from contextlib import ExitStack

import torch

import torchflops

X = torch.ones(2, 2, requires_grad=True)


def threads(count):
    for _ in range(count):
        thread = threading.Thread(target=lambda: (X @ X).sum().backward())
        thread.start()
        thread.join()


def nested_labels(depth):
    with ExitStack() as labels:
        for level in range(depth):
            labels.enter_context(torch.profiler.record_function(f"level {level}"))
            X @ X


for work, size in ((threads, 100), (threads, 1000), (nested_labels, 1000), (nested_labels, 3000)):
    with tempfile.TemporaryDirectory() as folder:
        with torchflops.record(f"{folder}/run.parquet", max_ops=None) as recording:
            work(size)
        start = time.perf_counter()
        repr(torchflops.analyze(recording.path))
        print(f"{size:,} {work.__name__.replace('_', ' ')}: {time.perf_counter() - start:.2f} s")
