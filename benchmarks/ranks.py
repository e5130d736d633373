"""A job of up to 1,024 ranks, made from one real trace: time against ranks, memory, and two cores against one."""

import sys
import tempfile
from pathlib import Path

from timing import TORCHFLOPS, megabytes, seconds

from torchflops.readers.opening import read_traces
from torchflops.trace.parquet import write_parquet

(trace,) = read_traces(
    sys.argv[1] if sys.argv[1:] else Path(__file__).resolve().parent.parent / "traces/gpt_train.json.gz"
)
with tempfile.TemporaryDirectory() as folder:
    commands = {}
    for ranks in (256, 512, 1024):
        (job := Path(folder, str(ranks))).mkdir()
        for rank in range(ranks):
            trace.metadata.rank, trace.metadata.world_size = rank, ranks
            write_parquet(trace, job / f"rank{rank}.parquet", overwrite=False)
        commands[f"{ranks} ranks, two cores"] = ["taskset", "-c", "0,1", TORCHFLOPS, "analyze", job]
    commands["1024 ranks, one core"] = ["taskset", "-c", "0", TORCHFLOPS, "analyze", job]
    times = seconds(commands, runs=5)
    for title, time in times.items():
        print(f"{title:24} {time:6.2f} s")
    print(f"two cores do {times['1024 ranks, one core'] / times['1024 ranks, two cores']:.2f} times the work of one")
    print(f"the coordinator peaks at {megabytes(commands['1024 ranks, two cores'], children=False):.0f} MB")
