"""Programs from real libraries, with and without `record`: the same output, losses bit for bit, and graphs."""

import os
import re
from pathlib import Path

import pytest
from support import run, run_python

import torchflops

PROGRAMS = Path(__file__).with_name("programs")


def reports(done):
    """Without gloo's greetings, which some releases print and the ranks interleave."""
    return sorted(line for line in done.stdout.splitlines() if not re.search(r"peer ranks|^\d*$", line))


@pytest.mark.parametrize(
    "name, library, ranks",
    [
        ("trainer", "transformers", 1),
        ("compiled", "transformers", 1),
        ("lightning_ddp", "lightning", 2),
        ("fsdp2", "torch", 2),
    ],
)
def test_recording_changes_nothing(name, library, ranks):
    pytest.importorskip(library)
    plain = reports(run_python(PROGRAMS / f"{name}.py"))
    assert len(plain) == ranks and ("0 graphs" not in plain[0]) == (name == "compiled")
    for folder, window in {"whole/": [], "window/": ["--skip", 3, "--steps", 2]}.items():
        assert reports(run("record", "-o", folder, *window, PROGRAMS / f"{name}.py")) == plain
        assert sorted(os.listdir(folder)) == [f"rank{rank}.parquet" for rank in range(ranks)]
    report = torchflops.analyze("window")
    steps = report.by("step").dropna(subset="step")
    assert steps.step.tolist() == [3, 4] and steps.flops.nunique() == 1 and steps.flops.min() > 0
    assert report.summary["complete"] and not report.notes
