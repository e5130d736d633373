"""Our own events in a running profile."""

from contextlib import AbstractContextManager, nullcontext

import torch

from torchflops import markers


def mark(category: str, name: str = "", /, **attributes: object) -> AbstractContextManager[object]:
    if not torch.autograd.profiler._is_profiler_enabled:
        return nullcontext()
    label = getattr(torch._C._profiler, "_RecordFunctionFast", torch.profiler.record_function)
    return label(markers.encode(category, name, **attributes))
