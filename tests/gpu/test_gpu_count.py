import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import MPIRUN, run, total_flops

import torchflops

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (shutil.which("ncu") and shutil.which("nvcc")), reason="needs ncu and nvcc"),
]
HERE = Path(__file__).parent
DGEMM = 2 * 2048 * 1024 * 512


@pytest.fixture(scope="module")
def dgemm(tmp_path_factory):
    program = tmp_path_factory.mktemp("build") / "dgemm"
    subprocess.run(["nvcc", HERE / "dgemm.cu", "-lcublas", "-o", program], check=True)
    return program


def test_a_c_program_is_counted_and_keeps_its_exit_status(dgemm):
    run("count", "-o", "c.parquet", "--", dgemm, 7, status=7)
    report = torchflops.analyze("c.parquet")
    assert (
        report.by("launch")[["flops", "flops_basis", "precision"]].values.tolist() == [[DGEMM, "counted", "fp64"]] * 3
    )
    assert report.summary["totals"]["idle_pct"] is None and report.summary["steps"] is None
    assert 2**30 < report.summary["memory"]["peak_reserved_bytes"] < 2**31  # without the copy that ncu replays from


def test_limits_and_filters_say_that_the_count_is_partial(dgemm):
    assert "stopped after 2 launches" in run("count", "--launches", 2, "-o", "two.parquet", "--", dgemm).stderr
    assert total_flops(torchflops.analyze("two.parquet")) == 2 * DGEMM
    assert "partial" not in run("count", "--launches", 3, "-o", "all.parquet", "--", dgemm).stderr
    assert "Nothing was counted" in run("count", "--kernel", "absent", "-o", "none.parquet", "--", dgemm).stderr


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_each_rank_is_counted_under_mpirun(dgemm):
    run("count", "-o", "job/", "--", dgemm, before=MPIRUN)
    assert torchflops.analyze("job").by("rank").flops.tolist() == [3 * DGEMM] * 2


def test_counted_beside_modelled_shows_a_deleted_loop_and_padding():
    pytest.importorskip("cupy")
    run("count", "--model", "-o", "c.parquet", "--", sys.executable, HERE / "deleted_loop.py")
    rows = torchflops.analyze("c.parquet").by("counters").query("model_flops > 0").set_index("op")
    assert rows.loc["kept", ["counted_flops", "model_flops"]].tolist() == [21_626_880_000] * 2
    assert rows.loc["deleted", ["counted_flops", "model_flops"]].tolist() == [0, 21_626_880_000]
    assert rows.model_flops["aten::mm"] == 2 * 4096**2 and rows.counted_over_model["aten::mm"] > 1
