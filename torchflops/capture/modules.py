"""Marks each eager module call with the module's path in its model.

This wraps `Module.__call__`. Global forward hooks would be simpler, but compiled code guards on them, so adding
one recompiles it.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import nn
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler
from torch.compiler import is_compiling

from torchflops import markers
from torchflops.capture.dynamo import active_compiler, patch_unseen, transparent


class _Depth(threading.local):
    inside = False


class ModuleWatcher:
    """`on_outermost` gets each call of a module with parameters that no other module made, before it runs."""

    def __init__(self, undo: ExitStack, on_outermost: Callable[[int, object], None]) -> None:
        self._known: dict[int, tuple[ref[nn.Module], str, bool]] = {}
        self._roots: list[str] = []
        self._watching = True
        self.calls = 0
        self.depth = _Depth()
        original, depth, known = nn.Module.__call__, self.depth, self._known

        @transparent
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or active_compiler() is not None or not self._watching:
                return original(module, *args, **kwargs)
            entry = known.get(id(module))
            _, label, has_parameters = (
                entry if entry and entry[0]() is module else self._learn(module, sys._getframe(1))
            )
            outermost = not depth.inside
            if outermost and has_parameters and torch._C._current_graph_task_id() == -1:  # not a checkpoint's rerun
                on_outermost(id(module), _first_shape(args, kwargs))
            self.calls += 1
            depth.inside = True
            try:
                if not profiler._is_profiler_enabled:
                    return original(module, *args, **kwargs)
                with _RecordFunctionFast(label):
                    return original(module, *args, **kwargs)
            finally:
                depth.inside = not outermost

        patch_unseen(undo, nn.Module, "__call__", call)
        undo.callback(setattr, self, "_watching", False)  # torch.compile(model) keeps the bound wrapper

    def _learn(self, module: nn.Module, frame: FrameType | None) -> tuple[ref[nn.Module], str, bool]:
        """A model is not always called itself (`generate`, `training_step`), so the callers' variables are searched."""
        root = module
        if _has_parameters(module):
            while frame:
                for value in list(frame.f_locals.values()):
                    if (
                        issubclass(type(value), nn.Module)
                        and "_modules" in vars(value)
                        and any(each is root for each in value.modules())
                    ):
                        root = value
                frame = frame.f_back
        title, prefix = type(getattr(root, "_modules", {}).get("_orig_mod", root)).__name__, ""
        if _has_parameters(root) and id(root) not in self._known:
            self._roots.append(title)
            title += f"#{self._roots.count(title)}" * (self._roots.count(title) > 1)
            prefix = f"{title}." * (len(self._roots) > 1)  # a second model's paths must not mix with the first's
        for path, each in root.named_modules():
            path = ".".join(part for part in path.split(".") if part != "_orig_mod")
            if not (entry := self._known.get(id(each))) or entry[0]() is not each:
                label = markers.encode("module", prefix + path if path else title)
                self._known[id(each)] = ref(each), label, _has_parameters(each)
        return self._known[id(module)]


def _has_parameters(module: nn.Module) -> bool:
    return any(each._parameters and any(p is not None for p in each._parameters.values()) for each in module.modules())


def _first_shape(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor) and not each.is_nested)
    return next((tuple(each.shape) for each in tensors), None)
