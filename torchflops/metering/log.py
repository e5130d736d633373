"""What was seen of one step: its calls, and the parts of the program in which they were made."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from torchflops.capture.data.readings import Deferred, Reading
from torchflops.metering.calls import Call

Kind = Literal["between", "module", "compiled", "replay", "backward", "updated"]
"""`updated` follows an optimizer's step. Like `between`, it is the program's own code."""
Role = Literal["no gradients", "forward", "backward", "again", "update"]
"""`again`: a backward pass has enabled gradients anew, as a checkpoint does. `update`: an optimizer's own."""


class Segment(NamedTuple):
    """A stretch of a step, with all that is known before it runs."""

    kind: Kind
    given: object = None
    evaluating: bool | None = False
    """As `Evaluations.is_evaluating`."""
    sizes: object = None
    """Of its inputs."""

    @property
    def outline(self) -> object:
        return self[:3]


class Graph:
    """A CUDA graph, with the log of its capture."""

    def __init__(self) -> None:
        self.log = Log(BETWEEN, 0)
        self.read_before: Sequence[Deferred] = ()
        self.read_after: Sequence[Deferred] = ()


Entry = tuple[Call | Graph, int, Role, int | None]
"""With its segment's number, and in compiled code the autograd node that it makes or belongs to."""
Note = tuple[int, object]
"""A module with weights, as its id plus the size of its weight; and the size of its input."""
BETWEEN = Segment("between")
next_node = torch._C._autograd._get_sequence_nr


class Scrutiny:
    """Where a log's products came from. They are named by their position."""

    def __init__(self) -> None:
        self.unexplained: set[int] = set()
        self.layers: dict[int, tuple[int, int]] = {}
        """For a linear layer's products, its segment and its place in the notes."""
        self.nodes: dict[tuple[int, int], tuple[int, int]] = {}
        """The same, by the autograd node that the layer made, and its FLOPs."""


class Log:
    def __init__(self, first: Segment, first_node: int) -> None:
        self.first_node, self.segments = first_node, [first]
        self.notes: list[list[Note]] = [[]]
        """For each segment."""
        self.products: list[Entry] = []
        """Those whose count may be reused."""
        self.others: list[Entry] = []
        self.readings: dict[int, Reading | dict[int, Reading]] = {}
        """By position in `others`. A replay has one for each site."""
        self.scrutiny: Scrutiny | None = None
        self.differentiated: dict[int, object] = {}
        """Where they were looked for: the products in each backward segment's graph."""
        self.spoiled: str | None = None
        """Why it lacks some calls."""
        self.tokens: dict[bool | None, int] = {}
        """With gradients, without, and under None in evaluations."""
        self._reads_tokens: dict[bool | None, int] = {}

    @property
    def calls(self) -> int:
        return len(self.products) + len(self.others)

    @property
    def trains(self) -> bool:
        return any(each.kind == "backward" for each in self.segments)

    def retract_evaluation(self) -> None:
        """For the calls since the last one that trained."""
        for at in reversed(range(len(self.segments))):
            if (segment := self.segments[at]).evaluating is not False:
                self.segments[at] = segment._replace(evaluating=False)
            elif segment.kind != "between":
                break
        self.tokens.setdefault(True, self.tokens.pop(None, 0))

    def add_tokens(self, callee: int, gradients: bool | None, tokens: int) -> None:
        """Only the first callee's count. Others take the same batch, or its positions."""
        if self._reads_tokens.setdefault(gradients, callee) == callee:
            self.tokens[gradients] = self.tokens.get(gradients, 0) + tokens

    def has_calls_of(self, other: "Log") -> bool:
        return self.products == other.products and self.others == other.others and self.segments == other.segments
