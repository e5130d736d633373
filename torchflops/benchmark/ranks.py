"""`bench` under a launcher: one GEMM split over the ranks, and everyone's results on every rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from torchflops.benchmark import gemm
from torchflops.benchmark.runner import BURST, Runner, wait_for
from torchflops.launcher import Place
from torchflops.trace.metadata import BenchCase


@contextmanager
def process_group(place: Place, device: str, folder: Path) -> Iterator[None]:
    """Ranks meet at torchrun's address, or else through a file beside their traces."""
    if place.world_size == 1 or dist.is_initialized():
        yield
        return
    if device != "cpu":
        torch.cuda.set_device(device)
    store = (
        None
        if "MASTER_ADDR" in os.environ
        else dist.FileStore(str(folder / f".meeting-{place.run_id}"), place.world_size)
    )
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    with _stdout_on_stderr():  # in some releases gloo greets there, in the middle of our JSON
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world_size)
    try:
        yield
        dist.barrier()  # in torch 2.7, ending the group hangs if gloo's threads still hold our tensors
    finally:
        dist.destroy_process_group()


@contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    with open(os.dup(1), "wb") as stdout:
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)


def from_all_ranks(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def run_split(runner: Runner, precision: str) -> None:
    """Splits the largest GEMM that every rank ran alone by rows, and gathers the result on every rank."""
    ran = [
        case
        for case in runner.cases
        if (case.experiment, case.precision, case.batch) == ("gemm", precision, 1)
        and not (case.skipped or case.transfer)
    ]
    everywhere = set.intersection(*from_all_ranks({(case.m, case.n, case.k) for case in ran}))
    rank, world = dist.get_rank(), dist.get_world_size()
    if fitting := [case for case in ran if (case.m, case.n, case.k) in everywhere and case.m >= 32 * world]:
        whole = max(fitting, key=lambda case: case.m * case.n * case.k)
        rows = (rank + 1) * whole.m // world - rank * whole.m // world
        part = replace(whole, experiment="split", m=rows, mode="burst", cache="warm", rel_error=None, wrong=False)
        runner.run(part, lambda case: _Gathering(case, -(-whole.m // world)), repeats=BURST)


class _Gathering(gemm.Product):
    def __init__(self, case: BenchCase, most_rows: int) -> None:
        super().__init__(case)
        self._sent = self.out.new_empty(most_rows, case.n)  # all parts must be of one size
        self.out = self._sent[: case.m].copy_(self.out)
        self._gathered = self.out.new_empty(dist.get_world_size() * most_rows, case.n)

    def run(self) -> None:
        super().run()
        dist.all_gather(
            list(self._gathered.view(torch.uint8).chunk(dist.get_world_size())), self._sent.view(torch.uint8)
        )
        wait_for(self._case.device)
