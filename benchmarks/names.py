"""A trace of 50,000 products, each with a kernel name of its own: a real one, made distinct by a number."""

import json
import re
import tempfile
from itertools import cycle
from pathlib import Path

from timing import TORCHFLOPS, seconds

from torchflops.readers.opening import read_traces

KERNELS = 50_000
OPERANDS = {"Input Dims": [[64, 64], [64, 64]], "Input type": ["float", "float"]}

real = set()
for path in (Path(__file__).resolve().parent.parent / "tests/data/h200").glob("*.json.gz"):
    (trace,) = read_traces(path)
    real.update(trace.events.name[trace.events.category.isin("kernel")].used().values)

events = []
for number, name in zip(range(1, KERNELS + 1), cycle(sorted(real))):
    own, link = re.sub(r"(?=[<(])|$", f"_{number}", name, count=1), {"correlation": number}
    events += [
        {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "tid": 1, "ts": 30 * number, "dur": 20, "args": OPERANDS},
        {
            "ph": "X",
            "cat": "cuda_runtime",
            "name": "cudaLaunchKernel",
            "tid": 1,
            "ts": 30 * number + 5,
            "dur": 5,
            "args": link,
        },
        {"ph": "X", "cat": "kernel", "name": own, "ts": 30 * number + 10, "dur": 15, "args": link | {"device": 0}},
    ]

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "names.json")
    path.write_text(json.dumps({"deviceProperties": [{"name": "NVIDIA H200"}], "traceEvents": events}))
    print(f"{KERNELS:,} names from {len(real)}: {seconds({'': [TORCHFLOPS, 'analyze', path]}, runs=5)['']:.2f} s")
