"""Keeps what a benchmark measured apart from what it did to prepare."""

from torchflops.analysis.join.tables import Launches
from torchflops.columns import NONE
from torchflops.trace import Trace
from torchflops.trace.events import from_attributes
from torchflops.trace.spans import Spans


def measured_only(trace: Trace, launches: Launches) -> Launches:
    """A benchmark's launches without its warm-ups and cache flushes, and without those whose result was wrong."""
    events, cases = trace.events, trace.metadata.bench_cases
    if not cases:
        return launches
    repeat = Spans(events, events.category.isin("bench") & events.name.isin("measured")).around(launches.host_call)
    case = events.attributes.take(repeat, None).map(lambda text: from_attributes(text).get("case", NONE))
    right = case.test(lambda index: index in range(len(cases)) and not cases[index].wrong)
    return launches.assign(repeat=repeat, case=case)[right]
