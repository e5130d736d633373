"""What `record --native` costs a cuBLAS program, by its own clock. It needs a GPU, nvcc and nsys.

python benchmarks/native.py
"""

import subprocess
import tempfile
import time
from pathlib import Path

from timing import TORCHFLOPS

with tempfile.TemporaryDirectory() as folder:
    source, program = Path(__file__).resolve().parent.parent / "tests/gpu/cublas_calls.cu", f"{folder}/calls"
    subprocess.run(["nvcc", source, "-lcublas", "-lcublasLt", "-o", program], check=True)
    record = [TORCHFLOPS, "record", "--native", "--quiet", "--force", "-o", f"{folder}/run.parquet", "--"]
    for size in 3072, 128:
        for title, before in ("alone", []), ("recorded", record):
            start = time.perf_counter()
            own = float(
                subprocess.run([*before, program, "10000", str(size)], check=True, stdout=subprocess.PIPE).stdout
            )
            print(f"10,000 of n = {size}, {title}: {own:.3f} s, and {time.perf_counter() - start:.1f} s in all")
