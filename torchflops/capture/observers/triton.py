"""Marks Inductor's Triton kernels with their arguments, which torch drops when it profiles all threads."""

import re
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.autograd import profiler

from torchflops import markers
from torchflops.capture.observers.observer import Observer

_PARAMETERS = re.compile(r"^def \w+\((.*?)\):", re.M | re.S)
_CONSTANT = re.compile(r"^    ([A-Z][A-Z_\d]*)(?: ?: tl\.constexpr)? = ([\w*+ '\"]+?) *(?:#.*)?$", re.M)


def watch_triton(observer: Observer) -> None:
    def watch(heuristics: Any) -> None:
        autograd, run = torch._C._autograd, heuristics.CachingAutotuner.run
        enter, leave = autograd._record_function_with_args_enter, autograd._record_function_with_args_exit
        labels: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

        def marked_run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            handle = None
            try:
                if profiler._is_profiler_enabled and observer.active:
                    label = labels.get(kernel) or labels.setdefault(kernel, _label(kernel))
                    handle = enter(label, *map(_recordable, args))
            except Exception as error:
                observer.step_aside(error)
            try:
                return run(kernel, *args, **kwargs)
            finally:
                if handle is not None:
                    leave(handle)

        observer.patch(heuristics.CachingAutotuner, "run", marked_run)
        observer.patch(heuristics, "autograd_profiler", SimpleNamespace(_is_profiler_enabled=False))

    observer.when_imported("torch._inductor.runtime.triton_heuristics", watch)


def _recordable(value: object) -> object:
    return value if isinstance(value, torch.Tensor | float) or (isinstance(value, int) and abs(value) < 2**63) else None


def _label(kernel: Any) -> str:
    """A template's sizes are constants in its source."""
    name, source = kernel.inductor_meta.get("kernel_name", "triton kernel"), getattr(kernel.fn, "src", "")
    if not (name.startswith("triton_tem") and (parameters := _PARAMETERS.search(source))):
        return markers.encode("op", name)
    names = [each.partition(":")[0].strip() for each in parameters[1].split(",") if "constexpr" not in each]
    return markers.encode("op", name, parameters=names, constants=dict(reversed(_CONSTANT.findall(source))))
