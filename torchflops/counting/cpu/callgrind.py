"""Counts how often each instruction runs, under valgrind's callgrind."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from torchflops.command import run_command
from torchflops.counting.cpu.counts import Counts
from torchflops.errors import TorchflopsError

_OPTIONS = (
    *("--tool=callgrind", "--dump-instr=yes", "--dump-line=no", "--compress-pos=no", "--compress-strings=no"),
    *("--trace-children=yes", "--fair-sched=try", "--vgdb=no", "--smc-check=all-non-file"),
)
# A child begins with a copy of the counts, so they are written and cleared first.
_BEFORE_A_CHILD = [f"--dump-before={name}" for name in ("fork", "vfork", "posix_spawn*")]
# valgrind runs one thread at a time, so one that spins only holds the others up.
_NO_SPINNING = {"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0", "OPENBLAS_THREAD_TIMEOUT": "4"}
_ILLEGAL = re.compile(r"unhandled instruction bytes: (0x\w+)")
_NEGLIGIBLE, _TOO_MUCH = 1e-3, 0.5  # of the instructions; linkers' stubs belong to no file either
_NEVER_MATTERS = 100_000


def check_available() -> None:
    if platform.machine() != "x86_64":
        raise TorchflopsError("counting on a CPU needs perf's FLOP events, or an x86-64 processor and valgrind")
    if not shutil.which("valgrind"):
        raise TorchflopsError(
            "counting on this CPU needs valgrind. Install it with `conda install -c conda-forge valgrind`, whose "
            "version is far quicker than older ones, or with `apt install valgrind`. Outside a virtual machine, perf "
            "(`apt install linux-perf`) may count at full speed instead."
        )


def count(command: list[str], routine: str | None, stdin: IO[bytes] | None) -> tuple[Counts, int]:
    """With the exit status. A Fortran routine's symbol ends in an underscore."""
    from torchflops.counting.cpu.instructions import flops_in

    symbols = [routine, f"{routine}_"] if routine else []
    with tempfile.TemporaryDirectory(prefix="torchflops-") as name:
        options = _around(routine) if routine else [*_BEFORE_A_CHILD]
        options += [f"--callgrind-out-file={name}/counts.%p", f"--log-file={name}/log.%p"]
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        status = run_command(
            ["valgrind", *_OPTIONS, *options, *command], env=_NO_SPINNING | os.environ, stdin=stdin, **quiet
        )
        said = "".join(log.read_text(errors="replace") for log in Path(name).glob("log.*"))
        if illegal := _ILLEGAL.search(said):
            kind = "AVX-512" if illegal[1] == "0x62" else "an instruction"
            raise TorchflopsError(
                f"the program uses {kind} that valgrind cannot run. Build it without -march=native, as with "
                "-march=x86-64-v3, or count on a machine with perf's FLOP events."
            )
        executed = defaultdict[str, Counter[int]](Counter)
        for part in _parts(Path(name), symbols):
            _add(part, executed)
    if not executed:
        raise TorchflopsError(
            f"the program ran no routine named {routine}; `nm -C` lists names, but not inlined ones"
            if routine
            else f"valgrind counted nothing: {' '.join(said.split())[-300:]}"
        )
    counts, undecoded = Counts(Counter()), 0
    for file, addresses in executed.items():
        flops = flops_in(file, addresses)
        counts.flops.update(flops)
        undecoded += addresses.total() * (flops is None)
    share = undecoded / sum(each.total() for each in executed.values())
    if share > _TOO_MUCH and undecoded > _NEVER_MATTERS:
        raise TorchflopsError(
            f"{share:.0%} of the instructions were in code made at run time, as by Julia, Numba or oneDNN, which "
            "cannot be decoded. Count on a machine with perf's FLOP events."
        )
    counts.undecoded_share = share * (share > _NEGLIGIBLE and undecoded > _NEVER_MATTERS)
    return counts, status


def _around(routine: str) -> list[str]:
    """Where one name begins another, callgrind loses the first option for the shorter. So that one comes twice."""
    order = ("before", "_"), ("after", "_"), ("before", ""), ("after", ""), ("before", "")
    return [f"--dump-{when}={routine}{ending}" for when, ending in order]


def _parts(folder: Path, symbols: list[str]) -> Iterator[list[str]]:
    """A dump holds all threads' counts since the last, so those inside the routine include its workers'."""
    for last in (path for path in folder.glob("counts.*") if path.name.count(".") == 1):
        depth, earlier = 0, sorted(folder.glob(f"{last.name}.*"), key=lambda path: int(path.suffix[1:]))
        for path in (*earlier, last):
            lines = path.read_text(errors="surrogateescape").splitlines()
            if depth > 0 or not symbols:
                yield lines
            trigger = next((line for line in lines if line.startswith("desc: Trigger: ")), "")
            if trigger.partition("=")[2] in symbols:
                depth += 1 if "--dump-before" in trigger else -1
        if depth:
            raise TorchflopsError(
                f"callgrind lost track of {symbols[0]}, as it does if that forks; count without --routine"
            )


def _add(lines: list[str], executed: defaultdict[str, Counter[int]]) -> None:
    """The line after `calls=` has the cost of all that the call did."""
    file, is_a_call = "???", False
    for line in lines:
        if line.startswith("0x") and not is_a_call:
            address, times = line.split()
            executed[file][int(address, 16)] += int(times)
        elif line.startswith("ob="):
            file = line[3:]
        is_a_call = line.startswith("calls=")
