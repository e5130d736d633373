"""Becomes the user's command, with a plan in its environment. So its signals, input and exit status are its own."""

import importlib.util
import os
import re
import shutil
import signal
import sys
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from torchflops.capture.processes.handover import start_writer
from torchflops.capture.processes.plan import TOP, Plan
from torchflops.errors import TorchflopsError

_PYTHON = re.compile(r"python[\d.]*t?")
_STARTS_OTHERS = re.compile(r"(ba|da|z|k|fi|t?c)?sh|[sja]p?run|mpi(run|exec)[.\w]*|orterun|prterun|make|just|uvx?|pixi")
_NAMES_PYTHON = re.compile(r"python|torchrun|accelerate|deepspeed|\.(py|sh)\b")


def command_for(program: list[str], is_module: bool, injected: list[str]) -> list[str]:
    """Refuses what cannot be recorded. `injected` are a launcher's arguments for the script."""
    name = program[0]
    if is_module:
        _check_module(name)
    if is_module or _is_python_source(Path(name)):
        command = [sys.executable, *_own_flags(), *["-m"] * is_module, name, *injected, *program[1:]]
    elif found := shutil.which(name):
        command = [*program, *injected]
        if not (_interpreter_of(Path(found)) or _may_start_python(program)):
            raise TorchflopsError(
                f"{name} is not Python and names no Python program. If it starts one, record `sh -c '{name} ...'`; "
                "for a CUDA program of another kind, use `torchflops count`"
            )
    elif os.path.isfile(name) and os.access(name, os.R_OK):
        raise TorchflopsError(f"cannot run {name}: {_why_not(Path(name))}")
    else:
        raise TorchflopsError(f"cannot read the script {name}, and it is no command on PATH")
    if flag := _flag_that_hides_us(_spelled_out(command)):
        raise TorchflopsError(f"Python's option {flag} keeps torchflops out of the program; leave it out")
    return command


def become(command: list[str], plan: Plan) -> NoReturn:
    if command[0] != sys.executable:
        start_writer(plan, "watch", command[0], 2)
    execute(command, {name: value for name, value in os.environ.items() if name != TOP} | plan.environment())


def execute(command: list[str], environment: dict[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise TorchflopsError(f"cannot run {command[0]}: {error.strerror}") from error


def _check_module(name: str) -> None:
    sys.path.insert(0, os.getcwd())
    found = name.partition(".")[0] and importlib.util.find_spec(name.partition(".")[0])
    del sys.path[0]
    if not found:
        raise TorchflopsError(f"no module named {name!r}")


def _own_flags() -> list[str]:
    """As in `python -u -m torchflops`."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    return flags[:-1] if flags[-1:] == ["-m"] else []


def _is_python_source(path: Path) -> bool:
    if path.is_dir():
        return (path / "__main__.py").exists()
    if not (path.is_file() and os.access(path, os.R_OK)) or path.suffix == ".ipynb":
        return False
    if path.suffix in (".py", ".pyc", ".pyz", ".zip"):
        return True
    if interpreter := _interpreter_of(path):
        return any(_PYTHON.fullmatch(Path(word).name) for word in interpreter)
    try:
        with path.open("rb") as file:
            return path.suffix != ".sh" and bool(compile(file.read(2**22), path, "exec"))
    except (SyntaxError, ValueError):
        return False


def _why_not(path: Path) -> str:
    if path.suffix == ".ipynb":
        return "it is a notebook. Put `with torchflops.record():` in its cell"
    return "it is neither Python nor executable. For a shell script, record `bash SCRIPT`"


def _interpreter_of(path: Path) -> list[str]:
    """The words of a script's `#!` line."""
    if not os.access(path, os.R_OK):
        return []
    with path.open("rb") as file:
        return os.fsdecode(file.readline(256)).split() if file.read(2) == b"#!" else []


def _may_start_python(program: list[str]) -> bool:
    scripts = (Path(found) for word in program[1:] if (found := shutil.which(word)))
    return bool(
        _STARTS_OTHERS.fullmatch(Path(program[0]).name)
        or _NAMES_PYTHON.search(" ".join(program))
        or any(map(_interpreter_of, scripts))
    )


def _spelled_out(command: list[str]) -> list[str]:
    return [*_interpreter_of(Path(shutil.which(command[0]) or command[0])), *command]


def _flag_that_hides_us(command: list[str]) -> str | None:
    """-I and -E ignore PYTHONPATH, and -S skips sitecustomize."""
    for position, word in enumerate(command[:2], 1):
        if _PYTHON.fullmatch(Path(word).name):
            flags = takewhile(lambda each: each.startswith("-") and each not in ("-m", "-c"), command[position:])
            return next((flag for flag in flags if re.match(r"-[bBdiOPqsuvx]*[IES]", flag)), None)
    return None
