"""What was counted, as a trace."""

import time
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise

from torchflops.columns import Coded
from torchflops.host import cpu_name
from torchflops.markers import COUNTED
from torchflops.names import Precision
from torchflops.trace import Trace
from torchflops.trace.events import EventRecord, events_from_records, to_attributes
from torchflops.trace.metadata import Metadata, Observed

_OBSERVED = Observed(kernels=True, host_work=True, shapes=True, wall_time=True, torch=False)
_MIXED = 0.99


@dataclass
class Counts:
    flops: Counter[Precision]
    undecoded_share: float = 0.0
    """Of the instructions, if that is enough to matter."""
    sampled: bool = False


def trace_of(counts: Counts, name: str, duration_ns: int, omissions: list[str]) -> Trace:
    """One clock covers the whole program, so each precision gets the share of it that it has of the FLOPs."""
    flops = dict((+counts.flops).most_common()) or {"unknown": 0}
    total, parts = sum(flops.values()), list[tuple[dict[str, object], float]]()
    for precision, own in flops.items():
        said: dict[str, object] = {"flops": own, "precision": precision} | ({"sampled": True} if counts.sampled else {})
        parts.append((said, (1 - counts.undecoded_share) * (own / total if total else 1)))
    parts += [({}, counts.undecoded_share)] * bool(counts.undecoded_share)
    edges = accumulate((max(round(share * duration_ns), 1) for _, share in parts), initial=time.time_ns() - duration_ns)
    records: list[EventRecord] = [
        {
            "category": "op",
            "name": COUNTED + name,
            "start_ns": start,
            "duration_ns": end - start,
            "thread": thread,
            "attributes": to_attributes(said),
        }
        for thread, ((said, _), (start, end)) in enumerate(zip(parts, pairwise(edges), strict=True))
    ]
    notes = list(omissions)
    if max(flops.values()) < _MIXED * total:
        notes.append("One clock covers all precisions, so each row shows the whole program's rate.")
    metadata = Metadata(source="count", observed=_OBSERVED, cpu=cpu_name(), notes=notes, complete=not omissions)
    return Trace(events_from_records(records).assign(tensor_device=Coded.full(len(records), "cpu")), metadata)
