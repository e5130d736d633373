"""Distinct calls and their work, by the formulas that the analysis uses."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import torch

from torchflops.analysis.formulas import arguments, registry
from torchflops.analysis.formulas.declared import registered_formulas
from torchflops.analysis.formulas.work import Work
from torchflops.capture.steps.series import Stamp

CPU = -1
_MOST_KNOWN = 4096
_PLAIN = frozenset((int, float, bool, type(None)))
_TIMINGS = 3  # the first call often sets a library up


class Call:
    """Equal calls share one of these, so it is compared by identity."""

    __slots__ = ("_given", "device", "is_simple", "name", "timings", "work", "yields")

    def __init__(self, name: str, device: int, work: Work, given: registry.Call | None = None) -> None:
        self.name, self.device, self.work, self._given = name, device, work, given
        self.yields = bool(given) and work.basis in ("unknown", "upper_bound") and _formula(name).yields_to_inner
        """To the calls inside it, if there are any."""
        self.is_simple = False
        """It is known to need no reading and no timing."""
        self.timings: list[tuple[Stamp, Stamp]] = []
        """Of its first runs, if it has no count."""

    @property
    def needs_timing(self) -> bool:
        return self.work.basis == "unknown" and len(self.timings) < _TIMINGS

    @property
    def time_ns(self) -> int | None:
        return min((ns for start, end in self.timings if (ns := start.until(end)) is not None), default=None)

    def scaled(self, size: int, before: int) -> "Call":
        """A linear layer's, for an input of another size."""
        return self if size == before else Call(self.name, self.device, Work(self.work.flops * size // before))

    def work_with(self, data: dict[str, list[int]]) -> Work:
        """With what was read of its masks or offsets."""
        return _work_with(self, tuple((name, tuple(values)) for name, values in data.items()))


class Calls(dict[object, Call]):
    def __init__(self, on_gpu_work: Callable[[], None]) -> None:
        self._on_gpu_work = on_gpu_work

    def learn(self, key: object, call: Call) -> Call:
        self.forget(16 * _MOST_KNOWN)
        if call.device != CPU:
            self._on_gpu_work()
        return self.setdefault(key, call)

    def forget(self, beyond: int = _MOST_KNOWN) -> None:
        """Best between steps: a recomputed call is known by being the same as a forward one."""
        if len(self) > beyond:
            self.clear()


def device_of(values: Iterable[Any]) -> int:
    for each in values:
        if isinstance(each, list | tuple) and (device := device_of(each)) != CPU:
            return device
        if isinstance(each, torch.Tensor) and not each.is_cpu:
            if not each.is_cuda:
                raise NotImplementedError(f"it cannot time a device of type {each.device.type}")
            return each.get_device()
    return CPU


def call_of(name: str, device: int, values: list[Any], attributes: dict[str, Any] | None = None) -> Call:
    """`values` are an operator's real arguments, in order. None of them is kept."""
    given = registry.Call(name, list(map(_described, values)), attributes or {}, {}, None)
    return Call(name, device, _work(given), given)


def _formula(name: str) -> registry.Formula:
    return registered_formulas().get(name) or registry.UNMODELLED


def _work(given: registry.Call) -> Work:
    return registry.work_of_call(_formula(given.name), given)


@lru_cache(maxsize=256)
def _work_with(call: Call, data: tuple[tuple[str, tuple[int, ...]], ...]) -> Work:
    return _work(call._given._replace(data=dict(data))) if call._given and data else call.work


def _described(value: Any) -> Any:
    """As a trace would give it, but with its text."""
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        if value.is_nested:
            return arguments.NOT_RECORDED
        return arguments.Tensor(tuple(value.shape), dtype, value.stride() if value.layout is torch.strided else ())
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if isinstance(value, torch.dtype):
        return arguments.NOT_RECORDED
    return value if isinstance(value, int | float | complex | str) else None


def signature(value: Any) -> object:
    """All that a formula may take from an argument."""
    if (kind := type(value)) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested
        return (value.shape, value.stride(), value.dtype, value.get_device()) if is_dense else _described(value)
    return tuple(map(signature, value)) if kind in (list, tuple) else _described(value)
