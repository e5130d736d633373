"""Marks each eager module call, and tells of each call that no module made.

This wraps `Module.__call__`. Global forward hooks would be simpler, but compiled code guards on them, so adding
one recompiles it.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler
from torch.compiler import is_compiling
from torch.utils._pytree import tree_iter

from torchflops.capture.dynamo import active_compiler, patch_unseen, transparent
from torchflops.capture.module_names import ModuleNames


class _Depth(threading.local):
    inside = False


class ModuleWatcher:
    def __init__(
        self, undo: ExitStack, names: ModuleNames, on_outermost: Callable[[nn.Module], None], fingerprinting: bool
    ) -> None:
        """`on_outermost` gets each model that is called from outside any module, before it runs."""
        self.fingerprint = 0
        """Of the calls' inputs since it was last set to 0. Equal work gives an equal one."""
        self._watching, self._depth = True, _Depth()
        original, depth, known = nn.Module.__call__, self._depth, names.known

        @transparent
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or active_compiler() is not None or not self._watching:
                return original(module, *args, **kwargs)
            entry = known.get(id(module))
            _, marker, has_weights = entry if entry and entry[0]() is module else names.learn(module)
            if (outermost := not depth.inside) and has_weights and self.is_outermost():
                on_outermost(module)
                if fingerprinting:
                    self._note(next((each for each in tree_iter((args, kwargs)) if isinstance(each, Tensor)), None))
            elif fingerprinting and args:
                self._note(args[0])
            depth.inside = True
            try:
                if not profiler._is_profiler_enabled:
                    return original(module, *args, **kwargs)
                with _RecordFunctionFast(marker):
                    return original(module, *args, **kwargs)
            finally:
                depth.inside = not outermost

        patch_unseen(undo, nn.Module, "__call__", call)
        undo.callback(setattr, self, "_watching", False)  # torch.compile(model) keeps the bound wrapper

    def is_outermost(self) -> bool:
        """Neither inside a module, nor in a backward pass, where a checkpoint runs modules again."""
        return not self._depth.inside and torch._C._current_graph_task_id() == -1

    def _note(self, value: object) -> None:
        if type(value) is Tensor and not value.is_nested:
            self.fingerprint = hash((self.fingerprint, value.shape, value.dtype, value.requires_grad))
