"""A finished torch profile as our trace: its JSON export, plus what only the profile in memory knows."""

import io
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec.structs import replace
from torch.autograd import DeviceType

from torchflops.capture.gpus import visible_gpus
from torchflops.capture.machine import process_facts
from torchflops.capture.saving.assembly import described
from torchflops.capture.saving.details import details_of
from torchflops.capture.saving.enrichment import with_details
from torchflops.capture.saving.estimates import with_estimates
from torchflops.capture.saving.spool import export
from torchflops.errors import TorchflopsError
from torchflops.files import StrPath
from torchflops.launcher import this_place, trace_path
from torchflops.readers.kineto.reader import read_kineto
from torchflops.trace import Trace
from torchflops.trace.events import Events
from torchflops.trace.metadata import OWN_PROFILE
from torchflops.trace.parquet import write_parquet

_RUNTIME_CALL = re.compile(r"(cuda|cu|hip)[A-Z]")
_PYTHON_FRAME = re.compile(r"nn\.Module: |<built-in |.*\(\d+\): ")


def trace_of_results(results: Any) -> Trace:
    with _export(results) as exported:
        return _completed(read_kineto(exported), results, estimated=True)


def last_cycle_of(profile: Any) -> Trace:
    trace = trace_of_profile(profile)
    actions = [
        profile.schedule(step).name
        for step in range(getattr(profile, "step_num", 0) + 1)
        if hasattr(profile, "schedule")
    ]
    if sum(now.startswith("RECORD") and last != "RECORD" for last, now in pairwise(["NONE", *actions])) > 1:
        trace.metadata.complete = False
        trace.metadata.notes.append(
            "torch keeps only a schedule's last cycle; torchflops.trace_handler keeps them all."
        )
    return trace


def trace_of_profile(profile: Any) -> Trace:
    """torch exports a profile only once. So a copy is left for the user, and one they took is done without."""
    owner = getattr(profile, "profiler", profile)
    if getattr(owner, "kineto_results", None) is None:
        raise TorchflopsError(
            "the profile has not finished, or its schedule never recorded: call analyze after its `with` block"
        )
    results = owner.kineto_results
    try:
        owner.kineto_results = results if isinstance(results, _Exported) else _Exported(results)
    except RuntimeError:
        trace = read_kineto(io.BytesIO(msgspec.json.encode(list(_as_chrome_events(results)))))
        trace.metadata.gpus = visible_gpus() if owner.use_device else []
    else:
        trace = read_kineto(owner.kineto_results.rewound())
    trace = _completed(trace, results, estimated=getattr(owner, "with_flops", False))
    return Trace(trace.events, described(trace.metadata, "profile", this_place(), process_facts()))


def trace_handler(path: StrPath | None = None, *, overwrite: bool = False) -> Callable[[Any], None]:
    """For torch.profiler's `on_trace_ready`: keeps every cycle in one Parquet trace."""
    output = trace_path(path, this_place(), stem="torchflops", overwrite=overwrite)
    cycles: list[Events] = []

    def save(profile: Any) -> None:
        trace = trace_of_profile(profile)
        replacing = overwrite or bool(cycles)
        cycles[:] = [Events.concat([*cycles, trace.events])]
        write_parquet(Trace(cycles[0], trace.metadata), output, overwrite=replacing)

    return save


def _export(results: Any) -> IO[bytes]:
    with tempfile.TemporaryDirectory(prefix="torchflops-") as folder:
        export(results, path := Path(folder, "trace.json"))
        return path.open("rb")  # the file lives on until it is closed


class _Exported:
    """Stands in for a profile's results, and can be saved again."""

    def __init__(self, results: Any) -> None:
        self._results, self._file = results, _export(results)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._results, name)

    def __del__(self) -> None:
        if "_file" in vars(self):
            self._file.close()

    def rewound(self) -> IO[bytes]:
        self._file.seek(0)
        return self._file

    def save(self, path: str) -> None:
        with Path(path).open("wb") as copy:
            shutil.copyfileobj(self.rewound(), copy)


def _as_chrome_events(results: Any) -> Iterator[dict[str, Any]]:
    """What the export would have held, less the grids, strides and copy sizes, which only it has."""
    for event in results.events():
        name, arguments = event.name(), dict[str, Any]()
        if event.device_type() != DeviceType.CPU:
            kinds = {"Memcpy": "gpu_memcpy", "Memset": "gpu_memset"}
            category = "gpu_user_annotation" if event.is_user_annotation() else kinds.get(name[:6], "kernel")
            arguments = {
                "correlation": event.correlation_id(),
                "device": event.device_index(),
                "stream": event.device_resource_id(),
            }
        elif _RUNTIME_CALL.match(name) and not event.is_user_annotation():
            category, arguments = "cuda_runtime", {"correlation": event.correlation_id()}
        elif _PYTHON_FRAME.match(name):
            category = "python_function"
        else:
            category = "user_annotation" if event.is_user_annotation() else "cpu_op"
            arguments = {"External id": event.correlation_id()}
            arguments |= {"Sequence number": event.sequence_nr(), "Fwd thread id": event.fwd_thread_id()}
            if types := event.dtypes():
                values = ["" if value is None else str(value) for value in event.concrete_inputs()]
                arguments |= {"Input Dims": event.shapes(), "Input type": types, "Concrete Inputs": values or None}
        start, duration = (event.start_ns() - results.trace_start_ns()) / 1000, event.duration_ns() / 1000
        yield {
            "ph": "X",
            "cat": category,
            "name": name,
            "tid": event.start_thread_id(),
            "ts": start,
            "dur": duration,
            "args": arguments,
        }


def _completed(trace: Trace, results: Any, estimated: bool) -> Trace:
    events = with_details(trace.events, details_of(results))
    return Trace(with_estimates(events) if estimated else events, replace(trace.metadata, observed=OWN_PROFILE))
