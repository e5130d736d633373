"""Keeps torch.compile away from our observers, so that recording changes nothing that it compiles."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

from torchflops.capture.patching import patch, when_imported

Function = TypeVar("Function", bound=Callable[..., Any])

active_compiler: Callable[[], object] = eval_frame.get_eval_frame_callback
"""Not None inside a call of a compiled function."""


def never_compiled(function: Function) -> Function:
    """Neither the function nor anything that it calls."""
    return _skipping(function, eval_frame._FrameAction.SKIP)


def transparent(function: Function) -> Function:
    """The function is not compiled, but what it calls is treated as if it were not there."""
    return _skipping(function, eval_frame._FrameAction.DEFAULT)


def _skipping(function: Function, callees: Any) -> Function:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def patch_unseen(undo: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    """A patch that is lifted while Dynamo loads or traces, so that it is in no graph and no guard."""
    original = vars(owner)[name]

    @contextmanager
    def lifted() -> Iterator[None]:
        if was_patched := vars(owner)[name] is replacement:
            setattr(owner, name, original)
        try:
            yield
        finally:
            if was_patched and in_force:
                setattr(owner, name, replacement)

    def lift_while_tracing(dynamo: ModuleType) -> None:
        patch(undo, dynamo.convert_frame, "_compile", lifted()(dynamo.convert_frame._compile))

    in_force = [True]
    patch(undo, owner, name, replacement)
    undo.callback(in_force.clear)
    when_imported(undo, "torch._dynamo", lift_while_tracing, during=lifted)
