"""Runs a program under Nsight Compute."""

import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

from torchflops.errors import TorchflopsError, plural
from torchflops.readers.ncu_csv import OBSERVED, header_line, read_ncu_csv
from torchflops.trace import Trace
from torchflops.trace.events import event_table
from torchflops.trace.metadata import Metadata

_WANTED = re.compile(
    r"^(sm__ops_path_tensor_src(?:_(?:fp64|tf32|fp16|bf16|fp8|fp6|fp4|int8))+(?:_dst_[a-z]+\d+)?"
    r"|sm__inst_executed_pipe_tensor(?:_op_hmma_type_hfma2)?"
    r"|smsp__sass_thread_inst_executed_op_[fdh](?:add|mul|fma)2?_pred_on|dram__bytes|gpu__time_duration)\s",
    re.M,
)
_NO_PERMISSION = (
    "this user may not read the GPU's performance counters (ERR_NVGPUCTRPERM). Run as root, give the container "
    "--cap-add SYS_ADMIN, or have the nvidia module loaded with NVreg_RestrictProfilingToAdminUsers=0."
)
_POLL_S = 0.002


@dataclass(frozen=True)
class Filter:
    kernel: str | None
    skip: int
    launches: int
    """0 for no limit."""

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise TorchflopsError(f"--kernel {self.kernel!r} is not a regular expression: {error.msg}") from None

    @property
    def pattern(self) -> str:
        """ncu hangs on NCCL's kernels: it replays one rank's while the others do not."""
        return "^(?!.*nccl)" + (f".*(?:{self.kernel})" if self.kernel else "") + ".*"


def available_metrics(ncu: str) -> list[str]:
    listing = subprocess.run([ncu, "--query-metrics"], capture_output=True, text=True, errors="replace")
    said = listing.stdout + listing.stderr
    if "ERR_NVGPUCTRPERM" in said:
        raise TorchflopsError(_NO_PERMISSION)
    if "gpu__time_duration" not in (metrics := list(dict.fromkeys(_WANTED.findall(said)))):
        raise TorchflopsError(f"Nsight Compute finds no GPU that it can count on: {' '.join(said.split())[:300]}")
    return [f"{metric}.sum" for metric in metrics]


def count(ncu: str, metrics: list[str], command: list[str], only: Filter) -> tuple[Trace, int]:
    """The trace, and the program's exit status."""
    with tempfile.TemporaryDirectory(prefix="torchflops-") as folder:
        log, result = Path(folder, "log"), Path(folder, "result.ncu-rep")
        options = {
            "--clock-control": "none",
            "--target-processes": "all",
            "--export": result,
            "--log-file": log,
            "--metrics": ",".join(metrics),
            "--kernel-name-base": "demangled",
            "--kernel-name": f"regex:{only.pattern}",
            "--launch-skip": only.skip,
        } | ({"--launch-count": only.launches + 1} if only.launches else {})  # one more shows that there are more
        status, memory = _run([ncu, *(str(each) for pair in options.items() for each in pair), *command], log)
        said = log.read_text(errors="replace") if log.exists() else ""
        as_csv = [ncu, "--import", str(result), "--csv", "--page", "raw", "--print-units", "base"]
        table = subprocess.run(
            as_csv, capture_output=True, text=True, errors="replace", env=os.environ | {"LC_ALL": "C"}
        ).stdout
    errors = [line.removeprefix("==ERROR== ") for line in said.splitlines() if line.startswith("==ERROR==")]
    own_errors = [line for line in errors if "application returned an error code" not in line]
    if "ERR_NVGPUCTRPERM" in said:
        raise TorchflopsError(_NO_PERMISSION)
    has_kernels = header_line(table.splitlines()) is not None
    if own_errors and not has_kernels:
        raise TorchflopsError(f"Nsight Compute failed: {' '.join(own_errors)}")
    trace = read_ncu_csv(table) if has_kernels else Trace(event_table(0), Metadata(source="ncu", observed=OBSERVED))
    omissions = [*_omissions(len(trace.events), only, status), *(f"Nsight Compute: {line}" for line in own_errors)]
    trace.metadata.notes += omissions
    trace.metadata.complete, trace.metadata.peak_reserved_bytes = not omissions, memory
    return Trace(trace.events[: only.launches or None], trace.metadata), status


def _omissions(launches: int, only: Filter, status: int) -> list[str]:
    conditions = {
        "Nothing was counted: the program launched no kernel that passes the filters.": not launches,
        (
            f"The count is partial: it stopped after {plural(only.launches, 'launch', 'launches')}. Raise "
            "--launches; 0 counts all."
        ): 0 < only.launches < launches,
        f"The count is partial: it leaves out the first {plural(only.skip, 'launch', 'launches')}.": only.skip,
        f"The count is partial: it has only kernels that match {only.kernel!r}.": only.kernel,
        f"The program ended with status {status}.": status,
    }
    return [note for note, holds in conditions.items() if holds]


def _run(command: list[str], log: Path) -> tuple[int, int | None]:
    """The exit status, and the most GPU memory that NVML saw the program's processes hold."""
    with subprocess.Popen(command, close_fds=False) as process:  # MPICH talks to a rank through inherited files
        # Ctrl-C reaches the program by itself. Either way ncu then writes what it has.
        previous = (
            signal.signal(signal.SIGINT, lambda *_: None),
            signal.signal(signal.SIGTERM, lambda *_: _terminate_program(process.pid)),
        )
        peak = _peak_memory(process, log)
        status = process.wait()
    signal.signal(signal.SIGINT, previous[0])
    signal.signal(signal.SIGTERM, previous[1])
    return status if status >= 0 else 128 - status, peak or None


def _peak_memory(process: "subprocess.Popen[bytes]", log: Path) -> int:
    """While ncu replays a kernel it holds a copy of the program's memory, so only readings between replays count."""
    peak, family, looked_at = 0, set[int](), 0.0
    with suppress(pynvml.NVMLError, psutil.Error):
        pynvml.nvmlInit()
        gpus = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        while process.poll() is None:
            if time.monotonic() > looked_at + 0.1:
                family, looked_at = (
                    {child.pid for child in psutil.Process(process.pid).children(recursive=True)},
                    time.monotonic(),
                )
            said = log.read_bytes() if log.exists() else b""
            users = [user for gpu in gpus for user in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
            time.sleep(_POLL_S)
            if said.endswith(b"\n") and log.stat().st_size == len(said):  # a replay's progress is an unfinished line
                peak = max(peak, sum(user.usedGpuMemory or 0 for user in users if user.pid in family))
    return peak


def _terminate_program(ncu: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(ncu).children(recursive=True):
            if "ncu" not in child.name():
                child.terminate()
