"""A trace to a finished report: torchflops beside Holistic Trace Analysis and json.load, as whole processes.

    python benchmarks/peers.py TRACE.json [ENVIRONMENT]

Holistic Trace Analysis is installed from PyPI into ENVIRONMENT, a temporary one by default.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import TORCHFLOPS, megabytes, seconds

HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir=sys.argv[2])
print(analysis.get_gpu_kernel_breakdown(visualize=False), analysis.get_temporal_breakdown(visualize=False))
"""

with tempfile.TemporaryDirectory() as folder:
    trace, parquet = Path(sys.argv[1]).resolve(), Path(folder, "trace.parquet")
    environment = Path(sys.argv[2] if sys.argv[2:] else Path(folder, "hta"))
    if not environment.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "-q", "HolisticTraceAnalysis", "pandas<3"], check=True)
    subprocess.run([TORCHFLOPS, "convert", trace, "-o", parquet], check=True)
    commands = {
        "Holistic Trace Analysis": [environment / "bin/python", "-c", HTA, trace, trace.parent],
        "json.load": [sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))", trace],
        "torchflops from JSON": [TORCHFLOPS, "analyze", trace],
        "torchflops from Parquet": [TORCHFLOPS, "analyze", parquet],
    }
    times = seconds(commands, runs=5)
    for name, time in times.items():
        ratios = f"{times['Holistic Trace Analysis'] / time:5.1f}x HTA  {time / times['json.load']:.3f} of json.load"
        print(f"{name:24} {time:6.2f} s  {ratios}  {megabytes(commands[name]):5.0f} MB")
    size, zipped = parquet.stat().st_size, len(gzip.compress(trace.read_bytes(), 6))
    print(f"Parquet is {size / 1e6:.2f} MB, {size / zipped:.3f} of the gzipped JSON")
