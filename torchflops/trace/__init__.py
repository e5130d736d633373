"""The trace that every source ends in: what was observed, without conclusions. docs/trace-format.md is its manual."""

from dataclasses import dataclass

from torchflops.trace.events import Events
from torchflops.trace.metadata import Metadata


@dataclass(frozen=True)
class Trace:
    events: Events
    metadata: Metadata
