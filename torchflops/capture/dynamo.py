"""Keeps torch.compile away from our observers, so that recording changes nothing that it compiles."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])

active_compiler: Callable[[], object] = eval_frame.get_eval_frame_callback  # type: ignore[attr-defined]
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
