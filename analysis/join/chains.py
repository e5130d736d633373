"""What a compiler would gain by fusing the memory-bound kernels that follow one another."""

import numpy as np

from torchflops.analysis.join.tables import Launches, Ledger
from torchflops.columns import Array, Groups, Mask, indices

# A fused chain takes so many times what its largest operator's bytes take at the rated bandwidth. A reduction needs a
# second pass. Both are fitted to torch.compile on an H200.
_ELEMENTWISE, _WITH_A_REDUCTION = 1.3, 3.0
_SHORTEST_NS = 2000


def is_eager_memory_work(table: Ledger) -> Mask:
    """torch's own kernels without dense arithmetic, whose bytes are known, and which no compiler has seen."""
    eager: Mask = table.op.test(lambda op: op and op.startswith("aten::")) & ~table.construct.isin("compiled code")
    return eager & table.category.isin("elementwise", "reduction and norm", "copies") & (table.streaming_ns > 0)


def fusable_ns(table: Launches) -> Array:
    """Compiling a model reaches neither its optimizer, nor a loss that is computed outside it."""
    saved, rows = np.zeros(len(table)), indices(~table.kind.isin("memset", "cpu"))
    outside = table.construct.isin("loss") & table.module.isin(None)
    fusable = is_eager_memory_work(table) & ~outside & ~table.phase.isin("optimizer")
    rows = rows[np.lexsort((table.stream[rows], table.device_index[rows]))]
    stretch = Groups.of(table.stream[rows], table.step[rows], table.phase[rows]).ids
    goes_on = fusable[rows] & (np.diff(stretch, prepend=0) == 0)
    chains, rows = Groups.of(np.cumsum(~goes_on)[fusable[rows]]), rows[fusable[rows]]
    calls = Groups.of(table.call[rows])
    largest = chains.max(calls.sum(table.streaming_ns[rows])[calls.ids])
    passes = np.where(chains.max(table.category[rows].isin("reduction and norm")), _WITH_A_REDUCTION, _ELEMENTWISE)
    time = np.maximum(chains.sum(table.duration_ns[rows]), 1)
    share = (1 - np.maximum(passes * largest, _SHORTEST_NS) / time).clip(0) * (chains.sum(table.calls[rows]) > 1)
    saved[rows] = table.duration_ns[rows] * share[chains.ids]
    return saved
