"""What each collective was, and how much it carried."""

import re
from typing import Any

import numpy as np

from torchflops.analysis.formulas.arguments import parse_arguments, tensors_in
from torchflops.analysis.join.tables import Collective, Launches
from torchflops.columns import Coded, apply, indices
from torchflops.trace import Trace
from torchflops.trace.events import from_attributes
from torchflops.trace.spans import Spans

_LABEL = re.compile(r"(nccl|rccl|xccl|gloo):")
_NAMES = {
    "all_reduce": "allreduce|crossdevicereduce",
    "reduce_scatter": "reducescatter",
    "all_gather": "allgather",
    "all_to_all": "alltoall|all2all",
    "send_recv": "sendrecv|coalesced",
    **{name: name for name in ("broadcast", "barrier", "reduce", "gather", "scatter", "send", "recv")},
}
_SIZES = {"Double": 8, "Long": 8, "ComplexFloat": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_ONE_BYTE = ("Byte", "Char", "Bool", "Float8")


def collectives(trace: Trace, table: Launches) -> Coded[Collective | None]:
    """Newer traces describe them on the kernel or around its launch. Older ones have only a label with the input."""
    events = trace.events
    none: Coded[Collective | None] = Coded.full(len(table), None)
    if not len(rows := indices(table.category.isin("collectives"))):
        return none
    own, described = table.event[rows], events.attributes.test(lambda text: text and '"collective":' in text)
    origins = np.where(table.kind[rows].isin("cpu"), own, table.origin[rows])
    telling = np.where(described[own], own, Spans(events, described & events.category.isin("op")).around(origins))
    label = Spans(events, events.category.isin("label", "op") & events.name.test(_LABEL.match)).around(origins)
    found = apply(
        lambda *facts: _collective(trace.metadata.world_size, *facts),
        table.kernel[rows],
        events.attributes.take(telling, None),
        *(events.columns[name].take(label, None) for name in ("name", "input_dims", "input_types")),
    )
    return none.replace(rows, found).distinct()


def _collective(
    world_size: int | None, kernel: str, attributes: str | None, label: str | None, dims: str | None, types: str | None
) -> Collective:
    said = from_attributes(attributes)
    name = next(filter(None, map(_name_in, (label or "", str(said.get("collective")), kernel))), "other")
    ranks, group = _number(said.get("collective_ranks")) or world_size, said.get("collective_group")
    dtype = str(said.get("dtype"))
    itemsize = 1 if dtype.startswith(_ONE_BYTE) else _SIZES.get(dtype, 0)
    given = itemsize * _number(said.get("collective_elements")) or _input_bytes(dims, types)
    results = itemsize * _number(said.get("collective_results"))
    gathered = given * (ranks or 0) if name in ("all_gather", "gather") else given
    return Collective(name, max(given, results) if results else gathered or None, ranks, group and str(group))


def _name_in(text: str) -> str | None:
    plain = text.partition("(")[0].lower().replace("_", "")
    return next((name for name, pattern in _NAMES.items() if re.search(pattern, plain)), None)


def _number(value: Any) -> int:
    return value if isinstance(value, int) and 0 < value < 2**56 else 0


def _input_bytes(dims: str | None, types: str | None) -> int:
    try:
        return sum(tensor.nbytes for tensor in tensors_in(parse_arguments(dims or "[]", types, None, None)))
    except (TypeError, ValueError):
        return 0
