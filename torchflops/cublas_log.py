"""The products in cuBLASLt's log."""

import re

CALL = re.compile(r"\]\[cublasLt\]\[(\d+)\]\[Trace\]\[(\w+)\]")
"""With its thread and its function."""
_OPERAND = r"desc=\[type=(\w+) rows=(\d+) cols=(\d+)([^]]*)\]"
_PRODUCT = re.compile(f" A{_OPERAND}.* B{_OPERAND}.* D{_OPERAND}")
_BATCH = re.compile(r"batchCount=(\d+)")


def product_in(line: str) -> dict[str, int | str] | None:
    """cuBLAS is column-major, so its columns are torch's rows."""
    if not (found := _PRODUCT.search(line)) or "Matmul]" not in line:
        return None
    elements, n, m = int(found[2]) * int(found[3]), int(found[10]), int(found[11])
    batch = _BATCH.search(found[12])
    return {"batch": int(batch[1]) if batch else 1, "m": m, "n": n, "k": elements // max(n, 1), "type": found[1]}
