"""Tells of each eager optimizer step. Compiled code would guard on a registered hook."""

import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from torchflops.capture.observers.compiler import EagerOnly
from torchflops.capture.observers.observer import Observer


def _after_step(self: Any) -> None:
    if not torch.compiler.is_compiling():
        observe: Any = "the observer's callback"
        observe(self)


def watch_optimizers(observer: Observer, eager: EagerOnly, on_step: Callable[[Any], None]) -> None:
    def observe(optimizer: Any) -> None:
        if not _is_inside_another_step(sys._getframe(1)):  # as when a subclass calls super().step()
            training_threads.add(get_ident())
            on_step(optimizer)

    # torch calls this empty method after each step, for profilers.
    hook = torch.optim.Optimizer._optimizer_step_code
    training_threads = eager.swap(observer, hook, _after_step, observer.guarded(observe))


def _is_inside_another_step(frame: Any) -> bool:
    while frame.f_code.co_name != "_optimizer_step_code":
        frame = frame.f_back
    step, above = frame.f_back.f_code, frame.f_back.f_back
    while above and above.f_code is not step:
        above = above.f_back
    return above is not None
