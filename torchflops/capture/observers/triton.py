"""Marks Inductor's Triton kernels with their arguments, which torch drops when it profiles all threads."""

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.autograd import profiler

from torchflops import markers
from torchflops.capture.observers.observer import Observer

_PARAMETERS = re.compile(r"^def \w+\((.*?)\):", re.M | re.S)
_CONSTANT = re.compile(r"^    ([A-Z][A-Z_\d]*)(?: ?: tl\.constexpr)? = ([\w*+ '\"]+?) *(?:#.*)?$", re.M)


class InductorKernel(NamedTuple):
    label: str
    name: str
    parameters: list[str]
    constants: dict[str, str]


def watch_triton(observer: Observer, on_flex_attention: Callable[[str, dict[str, Any], dict[str, str]], None]) -> None:
    """`on_flex_attention` gets such a kernel's name, its arguments by name, and its constants."""

    def watch(heuristics: Any) -> None:
        autograd, run = torch._C._autograd, heuristics.CachingAutotuner.run
        enter, leave = autograd._record_function_with_args_enter, autograd._record_function_with_args_exit
        known: WeakKeyDictionary[Any, InductorKernel] = WeakKeyDictionary()

        def marked_run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            handle = None
            try:
                if profiler._is_profiler_enabled and observer.active:
                    label, name, parameters, constants = known.get(kernel) or known.setdefault(
                        kernel, described(kernel)
                    )
                    handle = enter(label, *map(_recordable, args))
                    if "KV_NUM_BLKS" in constants:
                        on_flex_attention(name, dict(zip(parameters, args, strict=False)), constants)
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


def described(kernel: Any) -> InductorKernel:
    """A template's sizes are constants in its source."""
    name, source = kernel.inductor_meta.get("kernel_name", "triton kernel"), getattr(kernel.fn, "src", "")
    if not (name.startswith("triton_tem") and (parameters := _PARAMETERS.search(source))):
        return InductorKernel(markers.encode("op", name), name, [], {})
    names = [each.partition(":")[0].strip() for each in parameters[1].split(",") if "constexpr" not in each]
    constants = dict(reversed(_CONSTANT.findall(source)))
    return InductorKernel(markers.encode("op", name, parameters=names, constants=constants), name, names, constants)
