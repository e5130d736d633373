"""Every command, view and format on a large trace, and the report on other kinds and sizes of input.

python benchmarks/doors.py TRACE.json
"""

import gzip
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import TORCHFLOPS, megabytes, seconds

from torchflops.analysis.reports.views.catalogue import VIEWS

ROOT = Path(__file__).resolve().parent.parent
RECORD_OTHER_KINDS = """
import sys, torch
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(50)))
with torch.profiler.profile(record_shapes=True, with_stack=True) as profile:
    for _ in range(150):
        model(torch.ones(8, 8)).sum().backward()
profile.export_chrome_trace(sys.argv[1] + "/stacks.json")
with torch.profiler.profile(record_shapes=True) as profile:
    for shape in range(20_000):
        torch.ones(1 + shape // 200, 4) @ torch.ones(4, 1 + shape % 200)
profile.export_chrome_trace(sys.argv[1] + "/shapes.json")
"""


def write_ten_times(trace, path):
    """Each copy of the events is later than the last, and has its own ids."""
    head, opening, rest = trace.read_bytes().partition(b'"traceEvents": [')
    events, closing, tail = rest.rpartition(b"]")
    pieces = re.split(rb'("(?:ts|correlation|External id|id)": )(\d+)', events)
    numbers = list(map(int, pieces[2::3]))
    with path.open("wb") as file:
        file.write(head + opening)
        for copy in range(10):
            pieces[2::3] = [b"%d" % (number + copy * 10**8) for number in numbers]
            file.write(b"," * bool(copy) + b"".join(pieces))
        file.write(closing + tail)


with tempfile.TemporaryDirectory() as name:
    trace, folder = Path(sys.argv[1]), Path(name)
    parquet, analyze = folder / "trace.parquet", [TORCHFLOPS, "analyze"]
    subprocess.run([sys.executable, "-c", RECORD_OTHER_KINDS, folder], check=True, capture_output=True)
    (folder / "zipped.json.gz").write_bytes(gzip.compress(trace.read_bytes(), 6))
    (folder / "one_line.json").write_text(json.dumps(json.loads(trace.read_bytes()), separators=(",", ":")))
    write_ten_times(trace, folder / "ten_times.json")
    inputs = [trace, *sorted(folder.iterdir()), ROOT / "traces/gpt_train.json.gz"]
    python = f"import torchflops; torchflops.analyze({str(parquet)!r}).by(%r)"
    commands = {
        "--help": [TORCHFLOPS, "--help"],
        "calc": [TORCHFLOPS, "calc", "4", "6", "5", "--seconds", "1"],
        "devices": [TORCHFLOPS, "devices"],
        **{f"analyze {path.name} ({path.stat().st_size / 1e6:.1f} MB)": [*analyze, path] for path in inputs},
        "convert to Parquet": [TORCHFLOPS, "convert", trace, "--force", "-o", parquet],
        "analyze Parquet": [*analyze, parquet],
        **{f"--by {view}": [*analyze, parquet, "--by", view] for view in VIEWS if view != "bench"},
        **{
            f"--by launch --format {form}": [*analyze, parquet, "--by", "launch", "--format", form]
            for form in ("csv", "json")
        },
        **{
            f"-o report.{form}": [*analyze, parquet, "-o", folder / f"report.{form}"]
            for form in ("json", "png", "html")
        },
        "compare": [TORCHFLOPS, "compare", parquet, parquet],
        "convert to a timeline": [TORCHFLOPS, "convert", parquet, "--force", "-o", folder / "timeline.json.gz"],
        **{f"Python, by({view!r})": [sys.executable, "-c", python % view] for view in ("precision", "launch")},
    }
    for title, time in seconds(commands, runs=3).items():
        print(f"{title:44} {time:6.2f} s {megabytes(commands[title]):6.0f} MB")
    print(f"the page is {(folder / 'report.html').stat().st_size / 1e6:.2f} MB")
