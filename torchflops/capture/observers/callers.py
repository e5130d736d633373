"""Marks the line that calls each counted operator, and each of the few others that a finding may name.

Seeing a call costs about as much as profiling five. Most are a linear layer's, whose own mark has its line, or a
gradient's, which has its forward's. So an operator that a model's pass made only such calls of rests in later passes.
"""

import re
import sys
from collections import Counter
from functools import cache, partial
from threading import get_ident
from typing import Any

import torch

from torchflops.capture.dense import is_dense
from torchflops.capture.lines import mark_line
from torchflops.capture.observers.dispatch import Interceptor, Kernel, Wrapper, can_take, later_keys, takes_tensors
from torchflops.capture.observers.observer import Observer, never_compiled

_WAIT_FOR_A_GPU = ("aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::_unique2")
_OTHERS = re.compile(
    r"aten::(_log_softmax|nll_loss(2d)?_forward)$"
    r"|(?!(aten|prims|_?quantized|mkl|mkldnn|onednn|sparse|symm_mem|inductor)::)\w+::\w*(mm|matmul|linear|att(n|ention))"
)
_INNER = re.compile(r"aten::(_convolution|(cudnn|mkldnn|miopen)_convolution|.*_backward)\b")
_LINEAR, _MODULE_CALL = torch.nn.Linear.forward.__code__, torch.nn.Module._call_impl.__code__
_WORTH_RESTING = 8


class Callers:
    """A pass lasts from a model's call to its return, or in training to the end of the optimizer's step."""

    def __init__(self) -> None:
        self._interceptor: Interceptor | None = None
        self._models, self._threads = set[object](), set[int]()
        self._unmarked, self._marked, self._resting = Counter[str](), set[str](), list[str]()
        self._in_pass = self._learning = self._has_optimizer = False

    def watch(self, observer: Observer) -> None:
        self._interceptor, self._mark = Interceptor(observer), observer.guarded(self._mark_call)
        self._resting, self._wrappers = [], dict[str, Wrapper]()
        observer.undo.callback(setattr, self, "_interceptor", None)
        for name in filter(can_take, filter(_is_wanted, torch._C._dispatch_get_all_op_names())):
            self._interceptor.take(name, self._wrapper_for(name))

    def on_model(self, model: torch.nn.Module) -> None:
        if not (interceptor := self._interceptor):
            return
        self._in_pass = True
        self._threads.add(get_ident())
        if (kind := (id(model), getattr(model, "training", None), torch.is_grad_enabled())) not in self._models:
            self._models.add(kind)
            self._learning = True
            self._wake()
        elif not (self._learning or self._resting) and len(self._threads) == 1:  # the dispatcher has no lock
            self._resting = [
                name for name, calls in self._unmarked.items() if calls >= _WORTH_RESTING and name not in self._marked
            ]
            for name in self._resting:
                interceptor.release(name)

    def on_compiled_call(self) -> None:
        """Compiled code has no layers to mark."""
        self._wake()

    def on_return(self) -> None:
        if not (self._has_optimizer and torch.is_grad_enabled()):
            self._end_pass()

    def on_optimizer(self) -> None:
        if not self._has_optimizer:  # passes were taken to end sooner
            self._models.clear()
        self._has_optimizer = True
        self._end_pass()

    def _end_pass(self) -> None:
        self._in_pass = self._learning = False
        self._wake()

    def _wake(self) -> None:
        while self._resting and self._interceptor:
            self._interceptor.take(name := self._resting.pop(), self._wrapper_for(name))

    def _wrapper_for(self, name: str) -> Wrapper:
        """Kept, since a resting operator is taken again at every step."""
        if name not in self._wrappers:
            self._wrappers[name] = cache(partial(self._kernel_for, name))
        return self._wrappers[name]

    def _kernel_for(self, name: str, proceed: Kernel) -> Kernel:
        later, mark, only_waits = later_keys(), self._mark, name in _WAIT_FOR_A_GPU

        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            mark(name, None if only_waits and keys.has(torch._C.DispatchKey.CPU) else sys._getframe().f_back)
            return proceed(keys & later, *args, **kwargs)

        return never_compiled(kernel)

    def _mark_call(self, name: str, caller: Any) -> None:
        if not (in_backward := torch._C._current_graph_task_id() != -1):
            self._threads.add(get_ident())
        is_gradient = in_backward and not torch.is_grad_enabled()  # a checkpoint enables them to repeat its forward
        if (
            is_gradient
            or not caller
            or (caller.f_code is _LINEAR and getattr(caller.f_back, "f_code", 0) is _MODULE_CALL)
        ):
            self._unmarked[name] += self._learning
        else:
            self._marked.update([name] * self._in_pass)
            mark_line(caller)


@cache
def _is_wanted(name: str) -> bool:
    """One call from Python passes through several operators, of which the outermost is enough."""
    return (
        bool(is_dense(name) or name in _WAIT_FOR_A_GPU or _OTHERS.match(name))
        and not _INNER.match(name)
        and takes_tensors(name)
    )
