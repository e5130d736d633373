"""Brings a few integers from the program's tensors to the host, without making the GPU wait or keeping a tensor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Parameter

from torchflops.capture.marks import mark

Values = dict[str, Sequence[Tensor | int]]
"""Named, short lists of integers that are not negative. A tensor stands for all that it holds."""
Measure = Callable[..., Values]
"""Takes the tensors that are read."""
_PAGE = 2**18
_NOT_YET_COPIED = -1


class _Place(NamedTuple):
    """Where a CUDA graph will find a tensor."""

    storage: StorageWeakRef
    memory: tuple[int, torch.device, int]
    dtype: torch.dtype
    layout: tuple[Any, ...]

    @staticmethod
    def of(tensor: Tensor) -> "_Place":
        storage = tensor.untyped_storage()
        memory = storage.data_ptr(), tensor.device, storage.nbytes()
        return _Place(
            StorageWeakRef(storage), memory, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        )

    def tensor(self) -> Tensor:
        storage = torch._C._construct_storage_from_data_pointer(*self.memory)
        return torch.empty(0, dtype=self.dtype, device=self.memory[1]).set_(storage, *self.layout)


class Deferred(NamedTuple):
    """Nothing of ours may enter a graph, so its tensors are read around each replay."""

    site: int
    places: list[_Place]
    measure: Measure

    def measured(self) -> Values:
        return self.measure(*(each.tensor() for each in self.places))


class Reading(NamedTuple):
    site: int
    """One call of one operator."""
    values: Values | None
    """On the host, or on their way there. None in a graph's capture, whose replays give them."""

    def integers(self) -> dict[str, list[int]] | None:
        """None until the GPU has copied them."""
        found = {name: _integers(each) for name, each in (self.values or {}).items()}
        return None if any(_NOT_YET_COPIED in each for each in found.values()) else found


class Readings:
    """Each is marked in a trace by a `data` event that is named by its site."""

    def __init__(self, for_trace: bool = True) -> None:
        """Otherwise none is kept, and their events have no name."""
        self._for_trace, self._numbers, self._taken = for_trace, count(), dict[str, Reading]()
        self._page: Tensor | None = None
        self._used = 0
        self._capturing: list[Deferred] = []
        self._outlived_a_capture: set[StorageWeakRef] = set()

    def read(self, tensors: Sequence[Tensor], measure: Measure, same_as: Reading | None = None) -> Reading | None:
        """An earlier reading of the same values spares the work."""
        if not all(type(each) in (Tensor, Parameter) and (each.is_cpu or each.is_cuda) for each in tensors):
            return None
        site = next(self._numbers)
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            with self._mark(site), _unobserved():
                self._capturing.append(Deferred(site, list(map(_Place.of, tensors)), measure))
            return Reading(site, None)
        if same_as and same_as.values and (str(same_as.site) in self._taken or not self._for_trace):
            with self._mark(site, reading=same_as.site):
                return same_as
        return self._take(site, site, lambda: measure(*tensors))

    def end_capture(self) -> tuple[list[Deferred], list[Deferred]]:
        """What to read before and after each replay. The graph may reuse the memory of any other tensor."""
        captured, self._capturing, earlier = self._capturing, [], self._outlived_a_capture
        before = [each for each in captured if all(place.storage in earlier for place in each.places)]
        after = [each for each in captured if not any(place.storage.expired() for place in each.places)]
        outliving = {place.storage for each in after for place in each.places}
        self._outlived_a_capture = {each for each in earlier | outliving if not each.expired()}
        return [each for each in before if each.site not in {each.site for each in after}], after

    def read_deferred(self, sites: Sequence[Deferred]) -> list[Reading]:
        return [self._take(each.site, next(self._numbers), each.measured) for each in sites]

    def collected(self) -> dict[str, dict[str, list[int]]]:
        """Once the GPU has finished. If it is stuck, without what it has not copied."""
        taken, self._taken = self._taken, {}
        return {number: found for number, each in taken.items() if (found := each.integers())}

    def _mark(self, site: int, **attributes: int) -> AbstractContextManager[object]:
        return mark("data", str(site), **attributes) if self._for_trace else mark("data")

    def _take(self, site: int, number: int, measure: Callable[[], Values]) -> Reading:
        with self._mark(site, reading=number), _unobserved():
            reading = Reading(site, {name: [*map(self._on_the_host, each)] for name, each in measure().items()})
        if self._for_trace:
            self._taken[str(number)] = reading
        return reading

    def _on_the_host(self, values: Tensor | int) -> Tensor | int:
        """Not a copy on the GPU: torch.compile's CUDA graphs fail on finding a stranger in their memory."""
        if isinstance(values, int) or not values.is_cuda:
            return values if isinstance(values, int) else values.clone()
        if self._page is None or self._used + values.numel() > len(self._page):
            self._page = torch.full((_PAGE + values.numel(),), _NOT_YET_COPIED, device="cpu", pin_memory=True)
            self._used = 0
        strides = [prod(values.shape[axis + 1 :]) for axis in range(values.ndim)]
        copy, self._used = self._page.as_strided(values.shape, strides, self._used), self._used + values.numel()
        return copy.copy_(values, non_blocking=True)


def _integers(values: Sequence[Tensor | int]) -> list[int]:
    return [number for each in values for number in ([each] if isinstance(each, int) else each.flatten().tolist())]


@contextmanager
def _unobserved() -> Iterator[None]:
    """By autograd and by the program's own modes."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
    ):
        yield
