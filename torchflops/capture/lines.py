"""Finds the line of the user's or the model's code that is running, and names it without anyone's home folder."""

import inspect
import os
import re
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

import torch

from torchflops import markers
from torchflops.names import PLUMBING

_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_paths: dict[str, str | None] = {}
"""By a file's full name. None for one that is neither the user's nor a model's."""
_markers: dict[tuple[str, str, int], str] = {}
_LINE, _NEAR_LINE = markers.encode("line", ""), markers.encode("line", "", near=True)


def mark_line(frame: FrameType | None) -> None:
    """Leaves a `line` event that says who is calling. Compiled code knows only its function."""
    if frame and torch.autograd.profiler._is_profiler_enabled:
        plain = _NEAR_LINE if _is_generated(frame.f_globals) else _LINE
        if (marker := with_line(plain, frame)) is not plain:
            with torch._C._profiler._RecordFunctionFast(marker):
                pass


def with_line(marker: str, frame: FrameType | None) -> str:
    """The marker, with the innermost line from this frame outwards, if there is one."""
    while frame:
        if path := _path_of(file := frame.f_code.co_filename, frame.f_globals):
            if not (known := _markers.get(key := (marker, file, frame.f_lineno))):
                category, name, attributes = markers.decode(marker) or ("", "", {})
                place = _place(path, key[2], frame.f_code.co_qualname)
                known = _markers[key] = markers.encode(category, name, **attributes | place)
            return known
        frame = frame.f_back
    return marker


def definition_of(module_type: type) -> dict[str, Any]:
    """Where a module's `forward` begins. Nothing for torch's own modules, whose place is the line that calls them."""
    with suppress(AttributeError, ValueError):
        function = inspect.unwrap(inspect.getattr_static(module_type, "forward"))
        if path := _path_of(function.__code__.co_filename, function.__globals__):
            return _place(path, function.__code__.co_firstlineno, function.__code__.co_qualname) | {"near": True}
    return {}


def _place(path: str, number: int | None, function: str) -> dict[str, Any]:
    return {"line": f"{path}:{number or 0}", "function": function.replace(".<locals>", "")}


def _is_generated(names: dict[str, Any]) -> bool:
    return "extern_kernels" in names


def _path_of(file: str, names: dict[str, Any]) -> str | None:
    if file not in _paths:
        _paths[file] = _shortened(file, str(names.get("__name__")), _is_generated(names))
    return _paths[file]


def _shortened(file: str, module: str, is_generated: bool) -> str | None:
    installed = _INSTALLED.match(file)
    is_standard = not installed and file.startswith((_STANDARD_LIBRARY, "<frozen ", "<eval_with_key"))
    inside = PurePath(file[installed.end() if installed else 0 :]).as_posix()
    # Code that torch generates has no module, and names the file that wrote it.
    if is_generated or is_standard or not PLUMBING.isdisjoint((module.partition(".")[0], inside.partition("/")[0])):
        return None
    if installed or file.startswith("<"):
        return inside
    path = Path(file)
    with suppress(OSError, RuntimeError, ValueError):
        if Path.cwd() not in Path.home().parents and Path.cwd().parents:
            return Path(os.path.abspath(path)).relative_to(Path.cwd()).as_posix()
    folders = module.count(".") + (path.name == "__init__.py")
    return "/".join(path.parts[-1 - folders :]) if module in sys.modules else path.name
