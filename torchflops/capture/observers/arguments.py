"""Sees the real arguments of the operators whose work depends on them, in eager code, compiled code and backward."""

from functools import partial
from typing import Any

from torchflops.capture.data.arguments import DEPEND_ON_DATA, read_arguments
from torchflops.capture.data.readings import Readings
from torchflops.capture.observers.dispatch import Interceptor, Kernel, can_take, handle_of, later_keys
from torchflops.capture.observers.observer import Observer, never_compiled


def watch_operators(observer: Observer, readings: Readings) -> None:
    interceptor, waiting, read = Interceptor(observer), set(DEPEND_ON_DATA), observer.guarded(read_arguments)
    later = later_keys()

    def kernel_for(names: list[str], proceed: Kernel) -> Kernel:
        @never_compiled
        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            read(readings, names, args, kwargs)
            return proceed(keys & later, *args, **kwargs)

        return kernel

    def intercept(_: object = None) -> None:
        for name in list(filter(can_take, waiting)):
            waiting.remove(name)
            interceptor.take(name, partial(kernel_for, [each.name for each in handle_of(name).schema().arguments]))

    intercept()
    for library in ("flash_attn.flash_attn_interface", "flash_attn_interface", "flash_attn_3._C"):
        observer.when_imported(library, intercept)
