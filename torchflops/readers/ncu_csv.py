"""Turns the output of `ncu --csv --page raw` into a trace."""

import csv
import re
from decimal import Decimal

from msgspec.structs import replace

from torchflops.errors import TorchflopsError, plural
from torchflops.readers.opened import Opened
from torchflops.trace import Trace
from torchflops.trace.events import EventRecord, events_from_records, to_attributes
from torchflops.trace.metadata import COUNTED_PROFILE, Gpu, Metadata

_DURATION = "gpu__time_duration.sum"
_FLOP_COUNTER = re.compile(r"(sm__ops_path_tensor_src|smsp__sass_thread_inst_executed_op)_\w+\.sum")
_OTHER_COUNTER = re.compile(r"(dram__bytes|sm__inst_executed_pipe_tensor\w*|sm__pipe_tensor_cycles_active)\.sum")
_NOT_AVAILABLE = ("n/a", "nan", "")
_NUMBER = re.compile(r"(\d{1,3}(,\d{3}){1,9}|\d{1,30})(\.\d+)?([eE]\+?\d\d?)?")
_PREFIXES = {"K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_SCALES = {
    **dict.fromkeys(("", "inst", "cycle", "byte", "ns", "nsecond"), 1),
    **{f"{prefix}{unit}": scale for prefix, scale in _PREFIXES.items() for unit in ("byte", "inst", "cycle")},
    **{
        f"{prefix}{unit}": scale
        for prefix, scale in (("u", 10**3), ("m", 10**6), ("", 10**9))
        for unit in ("s", "second")
    },
}
_MAX_CSV_BYTES = 2**28
OBSERVED = replace(COUNTED_PROFILE, shapes=False)


def read(opened: Opened) -> Trace:
    if len(content := opened.read(_MAX_CSV_BYTES + 1)) > _MAX_CSV_BYTES:
        raise TorchflopsError(
            f"not a trace: it is neither Parquet nor JSON, and a CSV is limited to {_MAX_CSV_BYTES >> 20} MiB"
        )
    return read_ncu_csv(content.decode("utf-8-sig", "replace"))


def header_line(lines: list[str]) -> int | None:
    return next((number for number, line in enumerate(lines) if "Process ID" in line and "Kernel Name" in line), None)


def read_ncu_csv(text: str) -> Trace:
    """The program's own output and ncu's messages may stand around the table."""
    if (first := header_line(lines := text.splitlines())) is None:
        raise TorchflopsError(
            "not a trace: expected Parquet, an Nsight Systems file, or a PyTorch profiler's JSON or Nsight "
            "Compute's CSV in UTF-8, plain or compressed"
        )
    reader = csv.DictReader(lines[first:], delimiter=max(",;\t", key=lines[first].count), skipinitialspace=True)
    names = [
        name for name in reader.fieldnames or () if _FLOP_COUNTER.fullmatch(name) or _OTHER_COUNTER.fullmatch(name)
    ]
    if "Metric Name" in (reader.fieldnames or ()):
        raise TorchflopsError("this is Nsight Compute's details page; export it with --csv --page raw")
    if _DURATION not in (reader.fieldnames or ()) or not any(map(_FLOP_COUNTER.fullmatch, names)):
        raise TorchflopsError(
            f"the CSV lacks {_DURATION} or the FLOP counters; `torchflops count` collects the right ones"
        )
    units: dict[str, str] = {}
    kernels, counts, gpus, clock, untimed = [], [], {}, 0, 0
    try:
        for row in reader:
            if row[_DURATION] and row[_DURATION] in _SCALES:
                units = row
            elif row["Kernel Name"] and _NUMBER.fullmatch(row["ID"]):
                if None in row.values():
                    raise ValueError("the row is cut off")
                if _is_absent(row[_DURATION]):
                    untimed += 1
                    continue
                kernels.append(_kernel(row, units, clock))
                counts.append({name: None if _is_absent(row[name]) else _number(row, units, name) for name in names})
                clock += kernels[-1]["duration_ns"]
                gpus[kernels[-1]["device"]] = _gpu(row)
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise TorchflopsError(f"line {first + reader.line_num} of the CSV: {error}") from error
    if not kernels:
        raise TorchflopsError("the CSV has a header but no kernel")
    names = [name for name in names if any(each[name] is not None for each in counts)]  # the GPU lacks the others
    for kernel, own in zip(kernels, counts, strict=True):
        kernel["attributes"] = to_attributes({"counters": {name: own[name] for name in names}})
    notes = [] if any("path_tensor" in name for name in names) else ["No tensor-core counters were collected."]
    notes += [f"Left out: {plural(untimed, 'launch', 'launches')} without a duration."] * bool(untimed)
    metadata = Metadata(source="ncu", observed=OBSERVED, gpus=list(gpus.values()), notes=notes, complete=not untimed)
    return Trace(events_from_records(kernels), metadata)


def _is_absent(cell: str) -> bool:
    return cell.strip().lower() in _NOT_AVAILABLE


def _number(row: dict[str, str], units: dict[str, str], name: str) -> int:
    if not _NUMBER.fullmatch(text := row[name].strip()):
        raise ValueError(f"{name} is {row[name]!r}, not a number as ncu writes it; export with LC_ALL=C")
    return round(Decimal(text.replace(",", "")) * _SCALES[units.get(name, "")])


def _kernel(row: dict[str, str], units: dict[str, str], start_ns: int) -> EventRecord:
    if not units:
        raise ValueError("the row of units under the header is missing")
    return {
        "category": "kernel",
        "name": row["Kernel Name"],
        "duration_ns": _number(row, units, _DURATION),
        "device": _number(row, {}, "Device"),
        "stream": _number(row, {}, "Stream"),
        "correlation": _number(row, {}, "ID"),
        "start_ns": start_ns,
        "grid": _sizes(row["Grid Size"]),
        "block": _sizes(row["Block Size"]),
    }


def _sizes(text: str) -> str:
    return "[" + ",".join(re.findall(r"\d+", text)) + "]"


def _gpu(row: dict[str, str]) -> Gpu:
    sm_count, memory = (
        _number(row, {}, name) if row.get(name) else None
        for name in ("device__attribute_multiprocessor_count", "device__attribute_total_memory")
    )
    return Gpu(
        _number(row, {}, "Device"),
        row.get("device__attribute_display_name") or "unnamed GPU",
        row.get("CC"),
        sm_count,
        memory,
    )
