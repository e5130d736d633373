"""Marks each eager module call with the module's path in its model.

This wraps `Module.__call__`. Global forward hooks would be simpler, but compiled code guards on them, so adding
one recompiles it.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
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

_Known = tuple[ref[nn.Module], str, bool]
"""A module, its marker, and whether it has parameters."""


class _Depth(threading.local):
    inside = False


class ModuleWatcher:
    """`on_outermost` gets each call of a module with parameters that no other module made, before it runs."""

    def __init__(self, undo: ExitStack, on_outermost: Callable[[int, object], None]) -> None:
        self._known: dict[int, _Known] = {}
        self._roots: dict[int, tuple[str, str]] = {}
        self._titles = Counter[str]()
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

    def _learn(self, module: nn.Module, caller: FrameType) -> _Known:
        # Modules override nearly everything, and whatever one does, the program must go on.
        with suppress(Exception):
            self._name_all(_root_of(module, caller) if _has_parameters(module) else module)
        if not self._knows(module):
            self._known[id(module)] = ref(module), markers.encode("module", type(module).__name__), False
        return self._known[id(module)]

    def _knows(self, module: nn.Module) -> bool:
        return id(module) in self._known and self._known[id(module)][0]() is module

    def _name_all(self, root: nn.Module) -> None:
        title, prefix = type(dict(root.named_children()).get("_orig_mod", root)).__name__, ""
        if self._knows(root):
            title, prefix = self._roots.get(id(root), (title, ""))
        elif _has_parameters(root):
            self._titles[title] += 1
            title += f"#{self._titles[title]}" * (self._titles[title] > 1)
            prefix = f"{title}." * bool(self._roots)  # a second model's paths must not mix with the first's
            self._roots[id(root)] = title, prefix
        for path, each in root.named_modules():
            if not self._knows(each):
                path = ".".join(part for part in path.split(".") if part != "_orig_mod")
                label = markers.encode("module", prefix + path if path else title)
                self._known[id(each)] = ref(each), label, _has_parameters(each)


def _root_of(module: nn.Module, frame: FrameType | None) -> nn.Module:
    """A model is not always called itself (`generate`, `training_step`), so the callers' variables are searched."""
    while frame:
        for value in list(frame.f_locals.values()):
            is_module = issubclass(type(value), nn.Module) and "_modules" in vars(value)
            if is_module and any(each is module for each in value.modules()):
                module = value
        frame = frame.f_back
    return module


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _first_shape(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor) and not each.is_nested)
    return next((tuple(each.shape) for each in tensors), None)
