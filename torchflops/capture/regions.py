"""Declares work that no operator describes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torchflops import markers
from torchflops.capture.processes.startup import on_work
from torchflops.errors import TorchflopsError
from torchflops.names import check_precision, check_unit, declared_count

followers: list[Callable[[str, int], AbstractContextManager[object]]] = []
"""A meter's. Each gets a region's name and FLOPs."""


@contextmanager
def region(
    name: str, flops: float = 0, bytes: float | None = None, precision: str | None = None, unit: str | None = None
) -> Iterator[None]:
    """Gives everything inside the block this many FLOPs and bytes, in place of any operator's count.

    `unit` is needed only where the kernel's name and the precision leave it open: `tensor_core` or `cuda_core`.
    Works under `record`, a meter and torch.profiler, and does nothing otherwise.
    """
    label = markers.encode(
        "region",
        str(name),
        flops=_amount("flops", flops),
        bytes=None if bytes is None else _amount("bytes", bytes),
        precision=precision and check_precision(precision),
        unit=unit and check_unit(unit),
    )
    on_work()
    if torch := sys.modules.get("torch"):
        from torchflops.capture.lines import with_line

        with torch.profiler.record_function(with_line(label, sys._getframe())), ExitStack() as spans:
            for follower in followers:
                spans.enter_context(follower(str(name), _amount("flops", flops)))
            yield
    else:
        yield


def _amount(name: str, value: float) -> int:
    try:
        return declared_count(value)
    except (TypeError, ValueError, OverflowError):
        raise TorchflopsError(f"a region's {name} must be a number that is not negative, not {value!r}") from None
