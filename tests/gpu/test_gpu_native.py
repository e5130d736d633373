import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import MPIRUN, check_cublas_calls, flops_by, run

import torchflops
from torchflops.nsight import find_tool

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (shutil.which("ncu") and shutil.which("nvcc")), reason="needs Nsight Compute and nvcc"),
]
HERE = Path(__file__).parent


def built(name):
    subprocess.run(["nvcc", HERE / f"{name}.cu", "-lcublas", "-lcublasLt", "-o", name], check=True)
    return f"./{name}"


def test_each_kind_of_product_gets_its_sizes():
    assert run("record", "--native", "-o", "calls.parquet", "--", built("cublas_calls")).stdout == ""
    check_cublas_calls(torchflops.analyze("calls.parquet"))


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_ranks_are_recorded_with_the_launcher_outside_or_inside():
    run("record", "--native", "-o", "outside/", "--", program := built("dgemm"), before=MPIRUN)
    run("record", "--native", "-o", "inside/", "--", *MPIRUN, program)
    for report in map(torchflops.analyze, ("outside", "inside")):
        assert report.by("rank").flops.tolist() == [3 * 2 * 2048 * 1024 * 512] * 2 and not report.notes
        assert report.summary["memory"]["peak_reserved_bytes"] > 2**25
    run("record", "--native", "-o", "failed.parquet", "--", program, 7, status=7)


def test_a_report_of_emit_nvtx_is_exported_and_counted():
    profile = [find_tool("nsys", "this test"), "profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none"]
    subprocess.run([*profile, "-c", "cudaProfilerApi", "-o", "run", sys.executable, HERE / "ranges.py"], check=True)
    forward = 2 * 512 * 256 * 768 + 2 * 4 * 128 * 128 * 256
    assert flops_by(torchflops.analyze("run.nsys-rep"), "category")["matmul"] == 3 * 3 * forward


def test_counters_leave_no_kernel_of_cublas_unknown():
    run("count", "-o", "count.parquet", "--", built("cublas_calls"))
    assert set(torchflops.analyze("count.parquet").by("launch").flops_basis) == {"counted"}
