"""The processor's own FLOP events, through `perf stat`."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from torchflops.counting.cpu.counts import Counts
from torchflops.errors import TorchflopsError
from torchflops.names import Precision

# What one of each counts for. An FMA already counts twice, and AMD's event is in FLOP of any precision.
_EVENTS: dict[str, tuple[Precision, int]] = {
    "fp_arith_inst_retired.scalar_double": ("fp64", 1),
    "fp_arith_inst_retired.scalar_single": ("fp32", 1),
    **{f"fp_arith_inst_retired.{bits}b_packed_double": ("fp64", bits // 64) for bits in (128, 256, 512)},
    **{f"fp_arith_inst_retired.{bits}b_packed_single": ("fp32", bits // 32) for bits in (128, 256, 512)},
    "fp_ret_sse_avx_ops.all": ("unknown", 1),
}
_KNOWN_PRODUCT = "import numpy; x = numpy.ones((1024, 1024)); [x @ x.copy() for _ in range(8)]"
_KNOWN_FLOPS, _TOLERANCE = 8 * 2 * 1024**3, 0.05


def working_events() -> list[str]:
    """Empty unless perf has FLOP events that count a known product rightly. Most virtual machines hide them."""
    if not shutil.which("perf"):
        return []
    listed = subprocess.run(["perf", "list", "--raw-dump"], capture_output=True, text=True, errors="replace").stdout
    if not (events := [name for name in _EVENTS if name in listed.lower().split()]):
        return []
    with tempfile.TemporaryDirectory(prefix="torchflops-") as folder:
        output = Path(folder, "counts")
        subprocess.run(counting(events, output, [sys.executable, "-c", _KNOWN_PRODUCT]), capture_output=True)
        try:
            flops = counts_in(output.read_text()).flops.total()
        except (OSError, TorchflopsError):
            return []
    return events if abs(flops / _KNOWN_FLOPS - 1) < _TOLERANCE else []


def counting(events: list[str], output: Path, command: list[str]) -> list[str]:
    return ["perf", "stat", "-x", ";", "-o", str(output), "-e", ",".join(events), "--", *command]


def counts_in(text: str) -> Counts:
    """A line has the count, its unit, the event, how long it was counted, and that time's share in percent."""
    counts = Counts(Counter())
    for value, _, event, _, share, *_ in (line.split(";") for line in text.splitlines() if line.count(";") >= 4):
        if value == "<not supported>" or not (known := _EVENTS.get(event.partition(":")[0].lower())):
            continue
        if not value.isdecimal():
            raise TorchflopsError(f"perf did not count {event}: the program ended too soon for each event's turn")
        counts.flops[known[0]] += int(value) * known[1]
        counts.sampled |= not re.match("100", share)
    if not counts.flops:
        raise TorchflopsError("perf counted none of the FLOP events")
    return counts
