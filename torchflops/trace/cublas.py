"""cuBLAS's products as operators."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchflops.columns import Coded
from torchflops.markers import CUBLAS_PRODUCT
from torchflops.trace.events import Events, to_attributes


def as_products(events: Events, sizes: Mapping[int, dict[str, Any]]) -> Events:
    """An operator for each of these rows, with its time and its thread."""
    found = events[np.array(list(sizes), np.int64)]
    return found.assign(
        category=Coded.full(len(found), "op"),
        name=Coded.full(len(found), CUBLAS_PRODUCT),
        tensor_device=Coded.full(len(found), "cuda"),
        attributes=Coded.of(map(to_attributes, sizes.values())),
    )
