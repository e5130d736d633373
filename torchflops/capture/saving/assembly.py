"""A spool as a trace. What torch exported is never lost to a failure in what we add to it."""

import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from torchflops.capture.dense import is_dense
from torchflops.capture.saving import enrichment
from torchflops.capture.saving.cublas_log import with_cublas_products
from torchflops.capture.saving.details import Details
from torchflops.capture.saving.estimates import with_estimates
from torchflops.capture.saving.spool import FACTS, Facts, Period
from torchflops.columns import NONE
from torchflops.errors import ForeignFileError, NameTakenError, TorchflopsError
from torchflops.host import cpu_name
from torchflops.launcher import Place
from torchflops.names import VERSION
from torchflops.readers.kineto.reader import read_kineto
from torchflops.trace import Trace
from torchflops.trace.captures import only_captures
from torchflops.trace.events import Events, event_table
from torchflops.trace.metadata import OWN_PROFILE, Metadata, StepTiming


def read_facts(spool: Path) -> Facts:
    return msgspec.json.decode((spool / FACTS).read_bytes(), type=Facts)


@contextmanager
def consumed(spool: Path) -> Iterator[None]:
    """Removes the spool after the block, unless it is then the only copy of the recording."""
    try:
        yield
    except NameTakenError:
        shutil.rmtree(spool, ignore_errors=True)
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, TorchflopsError) else f"cannot write the trace: {error!r}"
        if not any(spool.glob("*.json")):
            shutil.rmtree(spool, ignore_errors=True)
            raise TorchflopsError(cause) from error
        kept = spool.rename(spool.with_name(spool.name.removeprefix(".")))
        raise TorchflopsError(f"{cause}. torch's own export, which `analyze` reads, is kept in {kept}") from error
    shutil.rmtree(spool, ignore_errors=True)


def assembled(spool: Path, facts: Facts) -> Trace:
    omissions, notes = list(facts.omissions), list(facts.notes)

    def enriched(events: Events, loss: str, enrich: Callable[..., Events], *arguments: Any) -> Events:
        try:
            return enrich(events, *arguments)
        except Exception as error:
            notes.append(f"{loss} ({error!r}).")
            return events

    def read(period: Period) -> Iterator[Trace]:
        try:
            with (spool / f"{period.name}.json").open("rb") as export:
                trace = read_kineto(export)
        except ForeignFileError:
            return  # nothing ran
        except FileNotFoundError:
            omissions.append(
                f"The recording is partial: part of it was removed from {spool.parent} while the program ran."
            )
            return
        events = trace.events
        if (details := spool / f"{period.name}.details").exists():
            events = enriched(events, "The trace lacks what only the profile in memory knew", _with_details, details)
        observed = replace(OWN_PROFILE, host_work=events is not trace.events, cpp_kernels=facts.marked_cpp_kernels)
        events = enriched(events, "Masks and offsets were left out", enrichment.with_readings, period.readings)
        if period.cublas_log:
            events = enriched(events, "cuBLAS's log was left out", with_cublas_products, period.cublas_log)
        events = enriched(events, "Triton's IR was left out", enrichment.with_programs, facts.triton_programs)
        events = enriched(events, "torch's own estimates were left out", with_estimates)
        events = enriched(events, "The clock samples were left out", enrichment.with_samples, period.samples)
        events = only_captures(events) if period.only_a_capture else events
        yield Trace(events, replace(trace.metadata, observed=observed))

    trace = joined([trace for period in facts.periods for trace in read(period)])
    events = enriched(
        trace.events,
        "The trace has no steps",
        enrichment.with_step_spans,
        facts.step_source,
        facts.first_step,
        facts.open_step,
    )
    if facts.python_threads is not None:
        loss = "Work that an operator hands to its pool threads may count twice"
        events = enriched(events, loss, enrichment.with_pool_threads_apart, facts.python_threads)
    recorded = int(events.category.isin("step").sum())
    if any(not period.only_a_capture for period in facts.periods):
        omissions += _shortfall(events, recorded, facts.steps_wanted)
    steps = [StepTiming(*each) for each in facts.step_timings]
    metadata = replace(
        trace.metadata, complete=not omissions, notes=list(dict.fromkeys(omissions + notes)), steps=steps
    )
    return Trace(events, metadata)


def joined(traces: Sequence[Trace]) -> Trace:
    if not traces:
        return Trace(event_table(0), Metadata(source="record", observed=OWN_PROFILE))
    metadata = max(traces, key=lambda trace: len(trace.metadata.gpus)).metadata
    periods, highest = [], NONE
    for trace in traces:  # CUPTI numbers its launches anew after it has been detached
        numbers = trace.events.correlation.astype(np.int64)
        periods.append(trace.events.renumbered(highest + 1 - numbers[numbers != NONE].min(initial=highest + 1)))
        highest = periods[-1].correlation.max(initial=highest)
    return Trace(Events.concat(periods), metadata)


def described(metadata: Metadata, source: str, place: Place, process: dict[str, Any]) -> Metadata:
    """With the machine, the process and its place in the job."""
    versions = {"torchflops": VERSION} | process.get("versions", {}) | metadata.versions
    return replace(
        metadata,
        source=source,
        run_id=place.run_id,
        host=socket.gethostname(),
        rank=place.rank,
        world_size=place.world_size,
        cpu=cpu_name(),
        **process | {"versions": versions},
    )


def has_computed(events: Events) -> bool:
    """A launcher, or a parent that only builds the model, has not. Before 2.9, torch calls `dot` on import."""
    dense = events.name.test(is_dense) & ~events.input_dims.isin("[[1],[1]]")
    return bool((events.category.isin("kernel", "region") | dense).any())


def _with_details(events: Events, path: Path) -> Events:
    return enrichment.with_details(events, msgspec.json.decode(path.read_bytes(), type=Details))


def _shortfall(events: Events, steps: int, steps_wanted: int | None) -> Iterator[str]:
    if not events.category.isin("op", "kernel", "region", "memcpy").any():
        yield "The trace is empty: no PyTorch operator or GPU kernel ran in this process during the window."
    elif steps_wanted and steps < steps_wanted:
        yield (
            f"Only {steps} of {steps_wanted} steps were recorded. Steps are found from the optimizer, or from calls of "
            "the outermost module when there is none."
        )
