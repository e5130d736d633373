"""The calls in the log that MKL_VERBOSE asks for."""

import re
from collections.abc import Iterable
from functools import cache

import numpy as np

from torchflops.columns import Coded
from torchflops.markers import BLAS
from torchflops.trace.events import Events, event_table, to_attributes

_CALL = re.compile(r"MKL_VERBOSE (\w+)\((.*)\) ([\d.]+)(ns|us|ms|s) (?:.*NThr:(\d+))?")
_ADDRESS = re.compile(r"0x\w+,?|\(nil\),?")
_NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9}
_HAS_INCREMENTS = re.compile(
    r"\w{1,3}(mv|sv|ger[uc]?|r2?|dot[uc]?|nrm2|asum|axpb?y|scal|copy|swap|rotm?|am(ax|in)|laswp)$"
)


def calls_in(log: Iterable[str], start_ns: int) -> tuple[Events, int | None]:
    """With the most threads that any had. The log tells no start, so they are laid end to end."""
    calls, durations, most, usual = [], [], 0, None
    for line in log:
        if not (found := _CALL.match(line)):
            usual = 1 if line.rstrip().endswith(" sequential") else usual  # only OpenMP's calls tell their threads
        elif call := _described(found[1].lower(), _ADDRESS.sub("", found[2]), threads := int(found[5] or 0) or usual):
            calls.append(call)
            durations.append(max(round(float(found[3]) * _NANOSECONDS[found[4]]), 1))
            most = max(most, threads or 0)
    described, lengths = Coded.of(calls), np.array(durations, np.int64)
    events = event_table(
        len(calls),
        category=Coded.full(len(calls), "op"),
        name=described.map(lambda call: call[0]).distinct(),
        attributes=described.map(lambda call: call[1]),
        tensor_device=Coded.full(len(calls), "cpu"),
        start_ns=start_ns + np.cumsum(lengths + 1) - lengths,
        duration_ns=lengths,
        thread=np.zeros(len(calls), np.int64),
    )
    return events, most or None


@cache
def _described(routine: str, text: str, threads: int | None) -> tuple[str, str | None] | None:
    """Nothing for a call that asks for its workspace's size, by -1, or that LAPACK rejects, by a negative `info`."""
    arguments = [int(each) if re.fullmatch(r"-?\d+", each) else each for each in text.split(",") if each]
    if (-1 in arguments or text.rpartition(",")[2].startswith("-")) and not _HAS_INCREMENTS.match(routine):
        return None
    return BLAS + routine, to_attributes({"arguments": arguments, "threads": threads})
