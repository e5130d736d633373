"""Runs a program with its libraries' logs switched on, and under Nsight Systems if it may use a GPU."""

import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from torchflops.command import run_command
from torchflops.errors import TorchflopsError
from torchflops.host import cpu_name
from torchflops.native.cublas import with_products
from torchflops.native.mkl import calls_in
from torchflops.readers.nsys.database import Database
from torchflops.readers.nsys.reader import traces_in
from torchflops.trace import Trace
from torchflops.trace.events import Events
from torchflops.trace.metadata import Metadata, Observed

_NSYS_OPTIONS = (
    *("--trace=cuda,nvtx,cublas-verbose", "--cuda-graph-trace=node", "--cuda-memory-usage=true"),
    *("--sample=none", "--cpuctxsw=none", "--kill=none", "--wait=primary", "--export=sqlite"),
)
# nsys would mix its own lines into the program's output, and keep a copy of it.
_WITH_OUR_STREAMS = 'echo $$ >"$0"; exec 0<&{0} 1>&{1} 2>&{2} {0}<&- {1}>&- {2}>&-; exec "$@"'
_LOGGING_S = 15e-6
_FROM_MKL = Observed(kernels=True, host_work=True, shapes=True, wall_time=False, torch=False)


def record_natively(command: list[str], nsys: str | None) -> tuple[list[Trace], int]:
    """A trace for each process that used a GPU, or else one of MKL's calls, or none; and the exit status."""
    with tempfile.TemporaryDirectory(prefix="torchflops-") as name:
        folder, began_ns = Path(name), time.time_ns()
        (mkl_log := folder / "mkl.log").touch()
        variables = os.environ | {"MKL_VERBOSE": "1", "MKL_VERBOSE_OUTPUT_FILE": str(mkl_log)}
        traces, status = (
            _under_nsys(nsys, command, variables, folder) if nsys else ([], run_command(command, env=variables))
        )
        seconds = (time.time_ns() - began_ns) / 1e9
        with mkl_log.open(errors="replace") as log:
            calls, threads = calls_in(log, began_ns)
    if not len(calls):
        return traces, status
    if not traces:
        share = f"MKL's calls took {int(calls.duration_ns.sum()) / 1e9:.3g} s"
        note = f"{share}{f' of the run, which took {seconds:.3g} s' * (not nsys)}. Arithmetic outside MKL is not seen."
        if (logging_s := _LOGGING_S * len(calls)) > seconds / 20:
            note += f" Logging {len(calls):,} calls added about {logging_s:.2g} s between them."
        traces = [Trace(calls[:0], Metadata(source="native", observed=_FROM_MKL, notes=[note]))]
    first = traces[0]
    metadata = replace(first.metadata, cpu=cpu_name(), cpu_threads=threads)
    if traces[1:]:
        metadata.notes.append("MKL's log names no process, so the calls of all are listed with this one.")
    return [Trace(Events.concat([first.events, calls]), metadata), *traces[1:]], status


def _under_nsys(nsys: str, command: list[str], variables: dict[str, str], folder: Path) -> tuple[list[Trace], int]:
    pid, said, export = folder / "pid", folder / "nsys.log", folder / "run.sqlite"
    logging = {"CUBLASLT_LOG_LEVEL": "2", "CUBLASLT_LOG_FILE": f"{folder}/cublas.%i.log"}
    logging |= {"CUBLAS_NVTX_LEVEL": "2", "CUBLASLT_NVTX_LEVEL": "2"}

    def reach(number: int) -> None:
        with suppress(ValueError):
            os.killpg(int(pid.read_text()), number)  # nsys gives it a session of its own

    with ExitStack() as stack:
        streams = [os.dup(each) for each in range(3)]
        for each in streams:
            os.set_inheritable(each, True)
            stack.callback(os.close, each)
        wrapped = ["bash", "-c", _WITH_OUR_STREAMS.format(*streams), str(pid), *command]
        status = run_command(
            [nsys, "profile", *_NSYS_OPTIONS, f"--output={folder}/run", *wrapped],
            reach,
            env=variables | logging,
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(said.open("w")),
            stderr=subprocess.STDOUT,
        )
    if not export.exists():
        what = "ran, but Nsight Systems made no report" if pid.exists() else "could not be started by Nsight Systems"
        raise TorchflopsError(f"{command[0]} {what}: {' '.join(said.read_text(errors='replace').split())[-400:]}")
    return [_with_log(trace, folder) for trace in traces_in(Database(export))], status


def _with_log(trace: Trace, folder: Path) -> Trace:
    trace.metadata.source = "native"
    (path := folder / f"cublas.{trace.metadata.pid}.log").touch()
    with path.open(errors="replace") as log:
        return with_products(trace, log)
