"""Tells of each eager optimizer step. Compiled code would guard on a registered hook."""

import sys
from collections.abc import Callable
from threading import get_ident
from types import FrameType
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
        if not _is_inside_itself(sys._getframe(3)):  # as when a subclass calls super().step()
            training_threads.add(get_ident())
            on_step(optimizer)

    # torch calls this empty method after each step, for profilers.
    hook = torch.optim.Optimizer._optimizer_step_code
    training_threads = eager.swap(observer, hook, _after_step, observer.guarded(observe))


def _is_inside_itself(frame: FrameType) -> bool:
    above = frame.f_back
    while above and above.f_code is not frame.f_code:
        above = above.f_back
    return above is not None
