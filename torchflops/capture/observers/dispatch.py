"""Python kernels in torch's dispatcher, just above the back ends. Neither autograd nor torch.compile sees them.

An operator has room for one, so those of a recording and of a meter call each other in turn.
"""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from torchflops.capture.observers.observer import Observer, never_compiled

Kernel = Callable[..., Any]
"""Takes the dispatch keys, and then the operator's arguments."""
Wrapper = Callable[[Kernel], Kernel]
"""Makes a kernel from the next one, which takes only the `later_keys`."""

_KEY = "BackendSelect"
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_wrappers: dict[str, list[Wrapper]] = {}
_libraries: dict[str, Any] = {}
_current: dict[str, Kernel] = {}
# Another thread may be inside one of our kernels when they are removed.
_kept_alive = deque[object](maxlen=4096)


def operator_named(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def handle_of(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return torch._C._dispatch_find_schema_or_throw(packet, overload)


@cache
def later_keys() -> Any:
    return torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))


def can_take(name: str) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(name) and not (
        (has_kernel(name, _KEY) and not (_wrappers.get(name) or name in _current))
        or has_kernel(name, "CompositeImplicitAutograd")
    )


def takes_tensors(name: str) -> bool:
    """torch may want any other operator's place for a kernel of its own."""
    return any("Tensor" in str(each.type) for each in handle_of(name).schema().arguments)


class Interceptor:
    def __init__(self, observer: Observer) -> None:
        self._taken: dict[str, Wrapper] = {}
        observer.undo.callback(lambda: list(map(self.release, list(self._taken))))

    def take(self, name: str, wrapper: Wrapper) -> None:
        self._taken[name] = wrapper
        _register(name, [*_wrappers.get(name, ()), wrapper])

    def release(self, name: str) -> None:
        wrapper = self._taken.pop(name)
        _register(name, [each for each in _wrappers[name] if each is not wrapper])


def _register(name: str, wrappers: list[Wrapper]) -> None:
    if name not in _libraries:
        # torch.library would remove the kernels at exit, before the program's early exit handlers have run.
        _libraries[name] = torch._C._dispatch_library("IMPL", name.partition("::")[0], "")
    _wrappers[name], kernel = wrappers, _redispatch(name)
    for wrap in wrappers or [_only_passing]:
        kernel = wrap(kernel)
    if keep := getattr(torch._C, "_dispatch_get_computed_kernel_for_dispatch_key", None):
        _libraries[name].reset()
        if wrappers:
            _libraries[name].impl(name, _KEY, kernel, True)
            _kept_alive.append(keep(name, _KEY))
    else:  # before torch 2.9 a kernel cannot be removed safely, so one stays, and calls the current one
        is_new, _current[name] = name not in _current, kernel
        if is_new:
            _libraries[name].impl(
                name, _KEY, never_compiled(lambda *args, **kwargs: _current[name](*args, **kwargs)), True
            )


@cache
def _only_passing(proceed: Kernel) -> Kernel:
    return lambda keys, /, *args, **kwargs: proceed(keys & later_keys(), *args, **kwargs)


@cache
def _redispatch(name: str) -> Kernel:
    """A tensor that stands for a number, as a size does in traced code, reaches Python as that number."""
    handle = handle_of(name)
    proceed = handle.redispatch_boxed

    @never_compiled
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return proceed(keys, *args, **kwargs)
        except RuntimeError as error:
            if "Expected a value of type" not in str(error):
                raise
        return proceed(keys, *map(_as_declared, args, handle.schema().arguments), **kwargs)

    return kernel


def _as_declared(value: Any, declared: Any) -> Any:
    if (dtype := _NUMBERS.get(type(value))) and "Tensor" in str(declared.type):
        return torch.scalar_tensor(value, dtype=dtype, device="cpu")
    return value
