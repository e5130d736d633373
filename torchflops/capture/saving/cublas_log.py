"""Turns the marks that cuBLAS left in a profile into operators, with the shapes from its log."""

from collections import defaultdict

import numpy as np

from torchflops.columns import Groups, indices, mask_of
from torchflops.cublas_log import CALL, product_in
from torchflops.markers import CUBLAS_MARK
from torchflops.trace.cublas import as_products
from torchflops.trace.events import Events
from torchflops.trace.spans import Spans


def with_cublas_products(events: Events, lines: list[str]) -> Events:
    """Each thread's marks pair with its lines in order. Products of aten's operators are known without them."""
    marks = indices(events.category.isin("runtime") & events.name.isin(CUBLAS_MARK))
    marks = marks[np.argsort(events.start_ns[marks], kind="stable")]
    logged = defaultdict[int, list[str]](list)
    for line in lines:
        if call := CALL.search(line):
            logged[int(call[1])].append(line)
    marked = {int(events.thread[marks[rows[0]]]): marks[rows] for rows in Groups.of(events.thread[marks]).rows()}
    if len(strangers := marked.keys() - logged.keys()) == len(absent := logged.keys() - marked.keys()) == 1:
        logged[strangers.pop()] = logged[absent.pop()]  # the profiler numbers a thread without operators its own way
    in_aten = events.name.take(Spans(events, events.category.isin("op")).around(np.arange(len(events))), "")
    foreign = ~in_aten.test(lambda name: name.startswith("aten::"))
    products = {
        row: product
        for thread, rows in marked.items()
        if len(rows) == len(logged[thread])
        for row, line in zip(rows.tolist(), logged[thread], strict=True)
        if foreign[row] and (product := product_in(line))
    }
    return Events.concat([events[~mask_of(marks, len(events))], as_products(events, products)])
