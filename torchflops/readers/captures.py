"""Reads the traces that `--capture` names."""

from collections.abc import Sequence

from torchflops.errors import TorchflopsError
from torchflops.readers.opening import read_traces
from torchflops.trace import Trace
from torchflops.trace.captures import only_captures


def read_captures(files: Sequence[str]) -> tuple[Trace, ...]:
    """An engine's folder also holds traces of its warm-up, or without shapes, which are passed over."""
    traces = (Trace(only_captures(each.events), each.metadata) for file in files for each in read_traces(file))
    captures = tuple(each for each in traces if each.events.category.isin("runtime").any())
    if files and not captures:
        raise TorchflopsError(
            f"{files[0] if len(files) == 1 else 'what --capture names'} holds no CUDA graph capture: it must be "
            "profiled, with CPU and CUDA activity and shapes, while the graphs are captured"
        )
    return tuple(each for each in captures if each.events.input_dims.test(bool).any()) or captures
