import gzip
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import torchflops

PRODUCT = "torch.ones(4, 5) @ torch.ones(5, 6)"
IMPORT_FLOPS = 4 * (torch.__version__ < "2.9")
"""torch's own two products, when its compiler is imported."""
since_torch_2_9 = pytest.mark.skipif(torch.__version__ < "2.9", reason="uses what torch 2.9 added")
ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
COMMAND = [sys.executable, "-m", "torchflops"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
TORCHRUN = [
    sys.executable,
    *["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"],
]
HOSTILE = '=cmd|"/c x"!A1 <img src=x onerror=alert(1)> [bold]$\\oops$\x1b[31m'
GEMMS = DATA / "h200" / "gemm_precisions.json.gz"


def h200(name):
    return DATA / "h200" / f"{name}.json.gz"


def run(*arguments, status=0, before=(), **options):
    done = subprocess.run(
        [*before, *COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=280, **options
    )
    assert done.returncode == status, done.stderr
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--format", "json", **options).stdout)


def refused(*arguments, **options):
    """The one-line message of a command that rejects its input."""
    done = run(*arguments, status=2, **options)
    assert done.stdout == ""
    assert done.stderr.startswith("torchflops: error: ") and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def script(text, name="script.py"):
    Path(name).write_text(textwrap.dedent(text), encoding="utf-8")
    return name


def total_flops(report):
    return report.summary["totals"]["flops"]


def flops_by(report, view):
    table = report.by(view).query("flops > 0")
    return dict(zip(table[view], table.flops, strict=True))


def loaded(trace):
    return json.loads(gzip.decompress(Path(trace).read_bytes()))


def saved(document, name="edited.json", **options):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(document, **options), encoding="utf-8")
    return name


def edited(trace, keep=lambda event: True, name="edited.json", **keys):
    """A real trace with some events removed or top-level keys replaced."""
    document = loaded(trace)
    return saved(document | keys | {"traceEvents": list(filter(keep, document["traceEvents"]))}, name)


def hostile_trace():
    document = loaded(h200("gpt_train_fp32"))
    document["deviceProperties"][0]["name"] = HOSTILE
    for event in document["traceEvents"]:
        if "sgemm_256x128" in event["name"] or event["name"].startswith("Optimizer.step"):
            event["name"] = HOSTILE
    return saved(document)


def run_python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done


def product():
    return torch.ones(4, 5) @ torch.ones(5, 6)


def record_script(text, *options, **expectations):
    done = run("record", "-o", "run.parquet", *options, script(text), **expectations)
    return done, torchflops.analyze("run.parquet")


def check_labelled_flops(report, labels):
    """Of gpu/unwrapped.py, whose labels begin with the precision and end with the FLOPs."""
    launches = report.by("launch").dropna(subset="label")
    assert launches.label.nunique() == labels
    for label, rows in launches.groupby("label"):
        if label == "unknown":
            assert rows.flops.isna().all() and "could not be followed" in rows.reason.iloc[0]
        else:
            assert rows.flops.sum() == int(label.split()[-1]) and rows.flops.notna().all(), label
            assert set(rows.query("flops > 0").precision) <= {label.split()[0]}, label


def check_cublas_calls(report):
    """Of gpu/cublas_calls.cu."""
    launches = report.by("launch").query("kind == 'kernel'")
    rows = launches.query("flops > 0 and label != 'cublasDtrsm_v2'")
    assert list(zip(rows.precision, rows.flops, strict=True)) == [
        ("fp64", 2 * 2048 * 1024 * 512),
        ("fp32", 2 * 640 * 320 * 160),
        ("fp32", 2 * 32 * 32 * 65536),
        ("fp32", 2 * 4096 * 1024),
        ("bf16", 2 * 1024 * 768 * 256),
        ("fp64", 10 * 2 * 128 * 64 * 32),
        ("fp64", 5 * 2 * 96 * 48 * 24),
        ("fp64", 8 * 256 * 192 * 128),
        ("fp16", 2 * 1536 * 896 * 384),
        ("fp64", 1000 * 1000 * 500),
        ("fp64", 2 * 3000 * 900),
        ("tf32", 2 * 1280 * 512 * 448),
        *[("fp64", 2 * 704 * 576 * 192)] * 2,
    ]
    assert rows["shape"].iloc[0] == "2048x1024x512" and not report.notes
    assert launches.query("kernel == 'own(float *)'").flops.isna().tolist() == [True]
