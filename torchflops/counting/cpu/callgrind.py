"""Counts how often each instruction runs, under valgrind's callgrind."""

import os
import platform
import re
import resource
import shutil
from collections import Counter, defaultdict
from pathlib import Path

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
_LARGEST_STACK = 2**32


class Callgrind:
    """One run, whose files go into a folder."""

    def __init__(self, folder: Path, routine: str | None) -> None:
        if platform.machine() != "x86_64":
            raise TorchflopsError("counting on a CPU needs perf's FLOP events, or an x86-64 processor and valgrind")
        if not shutil.which("valgrind"):
            raise TorchflopsError(
                "counting on this CPU needs valgrind. Install it with `conda install -c conda-forge valgrind`, whose "
                "version is far quicker than older ones, or with `apt install valgrind`. Outside a virtual machine, "
                "perf (`apt install linux-perf`) may count at full speed instead."
            )
        self._folder, self._routine = folder, routine
        # Fortran's symbols end in an underscore. Of MKL's aliases, callgrind knows the one in capitals.
        stem = (routine or "").removesuffix("_")
        self._stems = list(dict.fromkeys((stem, stem.upper() if stem.isalnum() else stem))) if routine else []
        self._symbols = {each + ending for each in self._stems for ending in ("", "_")}
        self._executed, self._functions = defaultdict[str, Counter[int]](Counter), set[str]()
        self.environment = _NO_SPINNING | os.environ

    def around(self, command: list[str]) -> list[str]:
        # Where one name begins another, callgrind loses the first option for the shorter. So that one comes twice.
        order = ("before", "_"), ("after", "_"), ("before", ""), ("after", ""), ("before", "")
        dumps = [f"--dump-{when}={stem}{ending}" for stem in self._stems for when, ending in order]
        stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
        return [
            *("valgrind", *_OPTIONS, *([*dumps, "--combine-dumps=yes"] if dumps else _BEFORE_A_CHILD)),
            f"--main-stacksize={stack if 0 < stack < _LARGEST_STACK else _LARGEST_STACK}",
            *(f"--callgrind-out-file={self._folder}/counts.%p", f"--log-file={self._folder}/log.%p", *command),
        ]

    def counts(self) -> Counts:
        said = "".join(log.read_text(errors="replace") for log in self._folder.glob("log.*"))
        if illegal := _ILLEGAL.search(said):
            raise TorchflopsError(
                f"the program uses {'AVX-512' if illegal[1] == '0x62' else 'an instruction'} that valgrind cannot run. "
                "Build it without -march=native, as with -march=x86-64-v3, or count where perf has FLOP events."
            )
        files = list(self._folder.glob("counts.*"))
        if not self._routine and files[1:] and all(each.name.count(".") == 1 for each in files):
            raise TorchflopsError("the program forks and has no symbols, so work would count twice; do not strip it")
        for each in files:
            self._read(each)
        if not self._executed and self._routine:
            alike = sorted((name for name in self._functions if self._stems[0].lower() in name.lower()), key=len)[:5]
            hint = f"it ran {', '.join(map(repr, alike))}" if alike else "an inlined or stripped one has no name"
            raise TorchflopsError(f"the program ran no routine named {self._routine}; {hint}")
        if not self._executed:
            raise TorchflopsError(f"valgrind counted nothing: {' '.join(said.split())[-300:]}")
        return _decoded(self._executed)

    def _read(self, path: Path) -> None:
        """A dump holds all threads' counts since the last, so those inside the routine include its workers'."""
        file, is_a_call, depth, is_wanted = "???", False, 0, True
        with path.open(errors="surrogateescape") as lines:
            for line in lines:
                if line.startswith("0x"):
                    if is_wanted and not is_a_call:  # the line after `calls=` has the cost of all that the call did
                        address, times = line.split()
                        self._executed[file][int(address, 16)] += int(times)
                elif line.startswith("ob="):
                    file = line[3:-1]
                elif line.startswith("fn="):
                    self._functions.add(line[3:-1])
                elif line.startswith("desc: Trigger: "):
                    is_wanted = depth > 0 or not self._routine
                    depth += (line[:-1].partition("=")[2] in self._symbols) * (1 if "--dump-before" in line else -1)
                is_a_call = line.startswith("calls=")
        if depth:
            raise TorchflopsError(f"callgrind lost track of {self._routine}, as when that forks; leave --routine out")


def _decoded(executed: dict[str, Counter[int]]) -> Counts:
    from torchflops.counting.cpu.instructions import flops_in

    counts, undecoded = Counts(Counter()), 0
    for file, addresses in executed.items():
        flops = flops_in(file, addresses)
        counts.flops.update(flops)
        undecoded += addresses.total() * (flops is None)
    share = undecoded / sum(each.total() for each in executed.values()) * (undecoded > _NEVER_MATTERS)
    if share > _TOO_MUCH:
        raise TorchflopsError(
            f"{share:.0%} of the instructions cannot be decoded: they were made at run time, as by Julia or Numba, or "
            "their file is gone. Count on a machine with perf's FLOP events."
        )
    counts.undecoded_share = share * (share > _NEGLIGIBLE)
    return counts
