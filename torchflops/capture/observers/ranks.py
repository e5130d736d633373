"""Notes this process's rank from torch.distributed: a program that starts its own workers tells no one else."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torchflops.capture.observers.observer import Observer


def watch_ranks(observer: Observer, on_rank: Callable[[int, int], None]) -> None:
    """`on_rank` gets the rank and the world size. By the end of a recording the group is often destroyed."""

    def note(group: Any) -> None:
        if isinstance(group, dist.ProcessGroup) and group.size() > 1:
            on_rank(group.rank(), group.size())

    if dist.is_available():
        note(dist.group.WORLD)
        observer.before(dist.distributed_c10d, "_update_default_pg", note)
