"""The trace that every source ends in: what was observed, without conclusions. docs/trace-format.md is its manual."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from torchflops.columns import NONE, Coded, Column, Table

FORMAT_VERSION = 1
MAX_EVENTS = 100_000_000

TEXT_COLUMNS = (
    "category",
    "name",
    "input_dims",
    "input_types",
    "input_values",
    "input_strides",
    "tensor_device",
    "grid",
    "block",
    "attributes",
)
INTEGER_COLUMNS: dict[str, Any] = {
    "start_ns": np.int64,
    "duration_ns": np.int64,
    "thread": np.int64,
    "device": np.int32,
    "stream": np.int64,
    "correlation": np.int64,
    "external_id": np.int64,
    "sequence": np.int64,
    "forward_thread": np.int32,
    "bytes": np.int64,
    "profiler_flops": np.int64,
}
DEVICE_CATEGORIES = ("kernel", "memcpy", "memset")


class Gpu(msgspec.Struct, frozen=True):
    index: int
    name: str = ""
    compute_capability: str | None = None
    sm_count: int | None = None
    memory_bytes: int | None = None


class StepTiming(msgspec.Struct, frozen=True):
    """A step that `record` saw. Steps with equal `work` called the same modules on the same shapes."""

    step: int
    work: str
    unprofiled_ns: int | None = None


class BenchCase(msgspec.Struct, frozen=True, kw_only=True):
    """One experiment of `bench`: what was asked for, and what the check of its result found."""

    experiment: str = "gemm"
    device: str
    precision: str
    m: int
    n: int
    k: int
    batch: int = 1
    layout: str = "nn"
    alpha: float = 1.0
    beta: float = 0.0
    fast_accumulation: bool = False
    threads: int | None = None
    cache: str = "warm"
    mode: str = "burst"
    transfer: str | None = None
    rel_error: float | None = None
    wrong: bool = False
    skipped: str | None = None


class Metadata(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    source: str
    events: int | None = None
    run_id: str | None = None
    command_id: str | None = None
    """Shared by all processes that one `record` reached."""
    alive_s: tuple[float, float] | None = None
    """From the process's start to the end of its recording, by its host's clock."""
    host: str | None = None
    rank: int | None = None
    world_size: int | None = None
    complete: bool = True
    notes: list[str] = []
    versions: dict[str, str] = {}
    gpus: list[Gpu] = []
    cpu: str | None = None
    cpu_threads: int | None = None
    blas: str | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    steps: list[StepTiming] = []
    largest_square: dict[str, dict[str, int]] = {}
    bench_cases: list[BenchCase] = []


@dataclass(frozen=True)
class Trace:
    events: Table
    metadata: Metadata


def event_table(length: int, **known: Column) -> Table:
    """Events with the given columns, and every other column absent."""
    text = {name: Coded.full(length, None) for name in TEXT_COLUMNS}
    integers = {name: np.broadcast_to(dtype(NONE), length) for name, dtype in INTEGER_COLUMNS.items()}
    return Table(**text, **integers).assign(**known)


def events_from_records(records: Sequence[dict[str, Any]]) -> Table:
    """Events from a few dictionaries with the same keys."""

    def column(name: str) -> Column:
        values = [record[name] for record in records]
        return Coded.of(values) if name in TEXT_COLUMNS else np.array(values, INTEGER_COLUMNS[name])

    return event_table(len(records), **{name: column(name) for name in (records[0] if records else ())})


def to_attributes(attributes: dict[str, Any]) -> str | None:
    return msgspec.json.encode(attributes).decode() if attributes else None


def from_attributes(text: str | None) -> dict[str, Any]:
    return msgspec.json.decode(text, type=dict[str, Any]) if text else {}
