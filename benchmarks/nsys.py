"""How long a million kernels take from Nsight Systems' export: a sample's rows, again and again.

python benchmarks/nsys.py
"""

import gzip
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from timing import TORCHFLOPS, seconds

SAMPLES = Path(__file__).resolve().parent.parent / "tests/data/nsys"
KERNELS, CALLS = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME"


def grown(name, path, kernels):
    path.write_bytes(gzip.decompress((SAMPLES / f"{name}.sqlite.gz").read_bytes()))
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"DELETE FROM {CALLS} WHERE correlationId NOT IN (SELECT correlationId FROM {KERNELS})")
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        ((own,),) = database.execute(f"SELECT count(*) FROM {KERNELS}")
        copies = f"WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < {kernels // own})"
        later = {"start": "start + n * 2e9", "end": "end + n * 2e9", "correlationId": "correlationId + n * 100000"}
        for table in tables & {KERNELS, CALLS, "NVTX_EVENTS"}:
            columns = [later.get(row[1], row[1]) for row in database.execute(f"PRAGMA table_info({table})")]
            database.execute(f"{copies} INSERT INTO {table} SELECT {','.join(columns)} FROM c CROSS JOIN {table}")


with tempfile.TemporaryDirectory() as folder:
    for name, kernels in ("plain", 1_000_000), ("ranges", 100_000):
        grown(name, path := Path(folder, f"{name}.sqlite"), kernels)
        load = f"from torchflops.readers.opening import read_traces; read_traces({str(path)!r})"
        times = seconds({"load": [sys.executable, "-c", load], "report": [TORCHFLOPS, "analyze", path]}, runs=3)
        print(f"{name}, {kernels:,} kernels: {times['load']:.2f} s to load, {times['report']:.2f} s to a report")
