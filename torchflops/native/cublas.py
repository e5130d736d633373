"""Puts the sizes from cuBLASLt's log on the NVTX ranges of the same calls."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from torchflops.columns import Groups, indices
from torchflops.cublas_log import CALL, product_in
from torchflops.errors import plural
from torchflops.trace import Trace
from torchflops.trace.cublas import as_products
from torchflops.trace.events import Events
from torchflops.trace.spans import Spans

_PRODUCT = re.compile(r"cublasLt\w*Matmul$")
_INNER = re.compile(r"cublasLt(?!Matmul$)")


def with_products(trace: Trace, log: Iterable[str]) -> Trace:
    """A thread's ranges pair with its lines in order, but only if they name the same functions throughout."""
    logged = defaultdict[int, list[tuple[str, str]]](list)
    for line in log:
        if (call := CALL.search(line)) and _PRODUCT.match(call[2]):
            logged[int(call[1])].append((call[2], line))
    events, is_label = trace.events, trace.events.category.isin("label")
    ranges = indices(is_label & events.name.test(_PRODUCT.match))
    ranges = ranges[np.argsort(events.start_ns[ranges], kind="stable")]
    inner = is_label & events.name.test(_INNER.match)
    routines = Spans(events, is_label & events.name.test(lambda name: name.startswith("cublas")) & ~inner).outermost()
    products, unmatched = dict[int, dict[str, int | str]](), 0
    for rows in (ranges[each] for each in Groups.of(events.thread[ranges]).rows()):
        own = logged.pop(int(events.thread[rows[0]]), [])
        if events.name[rows].tolist() != [name for name, _ in own]:
            unmatched += max(len(rows), len(own))
            continue
        for row, routine, (_, line) in zip(
            rows.tolist(), events.name.take(routines.around(rows), "").tolist(), own, strict=True
        ):
            if product := product_in(line):  # which has torch's rows and columns, the reverse of BLAS's
                products[row] = product | {"m": product["n"], "n": product["m"], "routine": routine}
    if unmatched := unmatched + sum(map(len, logged.values())):
        trace.metadata.notes.append(
            f"cuBLAS's log and Nsight Systems do not agree on {plural(unmatched, 'product')}, which stay unknown."
        )
    return Trace(Events.concat([events[~inner], as_products(events, products)]), trace.metadata)
