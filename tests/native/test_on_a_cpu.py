"""`count --device cpu` and `record --native`, on C programs with the real OpenBLAS, MKL and valgrind."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import COMMAND, MPIRUN, flops_by, refused, run, total_flops

import torchflops
from torchflops.counting.cpu import perf
from torchflops.nsight import find_tool

MKL = next(Path(sys.prefix, "lib").glob("libmkl_rt.so*"), None)
needs_valgrind = pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")


def built(folder, *libraries):
    command = [
        "gcc",
        "-O2",
        "-std=gnu11",
        Path(__file__).with_name("routines.c"),
        "-o",
        folder / "routines",
        *libraries,
    ]
    if not shutil.which("gcc") or subprocess.run(command).returncode:
        pytest.skip(f"needs gcc and {libraries[0]}")
    return folder / "routines"


@pytest.fixture(scope="module")
def openblas(tmp_path_factory):
    return built(tmp_path_factory.mktemp("openblas"), "-lopenblas")


@pytest.fixture(scope="module")
def mkl(tmp_path_factory):
    if not MKL:
        pytest.skip("needs `pip install mkl`")
    return built(tmp_path_factory.mktemp("mkl"), MKL, f"-Wl,-rpath,{MKL.parent}")


def counted(*arguments, **options):
    done = run("count", "--device", "cpu", "-o", "count.parquet", "--force", *arguments, **options)
    return done, torchflops.analyze("count.parquet")


@needs_valgrind
@pytest.mark.parametrize("threads", ["1", "2"])
def test_all_threads_are_counted_by_precision_and_a_fork_counts_nothing_twice(openblas, threads):
    done, report = counted("--", openblas, "dgemm fork sgemm", 256, env=os.environ | {"OPENBLAS_NUM_THREADS": threads})
    assert flops_by(report, "precision") == pytest.approx({"fp64": 2 * 256**3, "fp32": 256**3}, rel=0.01)
    totals = report.summary["totals"]
    assert totals["flops_basis"] == "counted" and totals["wall_tflops"] == pytest.approx(
        totals["flops"] / totals["wall_us"] / 1e6
    )
    assert "runs twice" in done.stderr and done.stdout.count("done") == 1


@needs_valgrind
def test_a_routine_is_counted_with_its_worker_threads(openblas):
    _, report = counted("--routine", "dgemm", "--", openblas, "dgemm dgetrf sgemm", 256)
    assert total_flops(report) == pytest.approx(2 * 256**3, rel=0.01) and not report.summary["complete"]
    said = run("count", "--device", "cpu", "--routine", "absent", "--", openblas, "none", 8, status=2).stderr
    assert "no routine named absent" in said


@needs_valgrind
def test_mkl_is_counted_and_piped_input_and_the_status_are_kept(mkl):
    _, report = counted("--routine", "dgemm", "--", mkl, "dgemm dgetrf", 0, 5, input="200", status=5)
    assert total_flops(report) == pytest.approx(2 * 200**3, rel=0.01)


@needs_valgrind
def test_code_that_cannot_be_decoded_gives_a_bound_or_a_refusal(openblas):
    done, report = counted("--", openblas, "dgemm jit", 256)
    assert report.summary["totals"]["flops_basis"] == "unknown" and "at least" in done.stdout
    assert "AVX-512" in run("count", "--device", "cpu", "--", openblas, "avx512", 8, status=2).stderr


@needs_valgrind
def test_a_second_run_that_does_other_work_is_refused():
    restarting = "import os; os.path.exists('done') or [open('done', 'w'), sum(range(3 * 10**8))]"
    assert (
        "far too soon" in run("count", "--device", "cpu", "--", sys.executable, "-S", "-c", restarting, status=2).stderr
    )


def test_a_missing_tool_or_a_stray_option_gets_its_remedy():
    bare = os.environ | {"PATH": "", "CUDA_HOME": "."}
    assert "conda-forge valgrind" in refused("count", "--device", "cpu", "--", sys.executable, env=bare)
    assert "--kernel has no meaning" in refused("count", "--device", "cpu", "--kernel", "x", "--", "true")
    assert "--steps has no meaning" in refused("record", "--native", "--steps", 2, "--", "true")
    if not Path("/opt/nvidia").exists():
        assert "`nsys` is not on PATH" in refused(
            "record", "--native", "--device", "cuda", "--", sys.executable, env=bare
        )


def test_perfs_lines_as_its_manual_gives_them():
    lines = """# started on Thu Jan  7 02:00:00 2027

10;;fp_arith_inst_retired.scalar_double:u;5000;100.00;;
100;;fp_arith_inst_retired.256b_packed_double:u;5000;100.00;;
1000;;fp_arith_inst_retired.128b_packed_single:u;5000;100.00;;
<not supported>;;fp_arith_inst_retired.512b_packed_double;0;100.00;;
"""
    assert (counts := perf.counts_in(lines)).flops == {"fp64": 410, "fp32": 4000} and not counts.sampled
    assert perf.counts_in("77;;fp_ret_sse_avx_ops.all;5000;50.01;;").sampled
    with pytest.raises(torchflops.TorchflopsError, match="ended too soon"):
        perf.counts_in("<not counted>;;fp_ret_sse_avx_ops.all;0;0.00;;")


def natively(*arguments, **options):
    return run("record", "--native", "--device", "cpu", *arguments, **options)


@pytest.mark.parametrize("setting", [{"MKL_NUM_THREADS": "1"}, {"MKL_THREADING_LAYER": "SEQUENTIAL"}])
def test_mkls_calls_get_their_standard_counts_and_a_query_is_no_work(mkl, setting):
    asked = "dgemm sgemm zgemm dsyrk dtrsm daxpy dgetrf dgeqrf dsyev"
    done = natively("-o", "run.parquet", "--", mkl, asked, 60, 3, status=3, env=os.environ | setting)
    report, n, half = torchflops.analyze("run.parquet"), 60, 30
    assert done.stdout == "done\n"
    assert {name.removeprefix("blas::"): flops for name, flops in flops_by(report, "op").items()} == {
        "dgemm": 2 * n**3,
        "sgemm": 2 * n * n * half,
        "zgemm": 8 * n * n * half,
        "dsyrk": n * n * half,
        "dtrsm": n * half**2,
        "daxpy": 2 * n,
        "dgetrf": 2 * n**3 // 3,
        "dgeqrf": 2 * n * half**2 - 2 * half**3 // 3,
    }
    assert "60x60x60 on 1 thread" in set(report.by("shape")["shape"])
    assert "count --device cpu" in report.summary["coverage"]["uncounted"][0]["remedy"]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_each_rank_records_its_own_calls(mkl):
    natively("-o", "job/", "--", mkl, "dgemm", 64, before=MPIRUN)
    assert torchflops.analyze("job").by("rank").flops.tolist() == [2 * 64**3] * 2


def test_a_call_that_mkl_rejects_has_no_flops(mkl):
    natively("-o", "run.parquet", "--", mkl, "dgemm rejected", 64)
    assert total_flops(torchflops.analyze("run.parquet")) == 2 * 64**3


def test_another_blas_points_to_count(openblas):
    assert "count --device cpu" in natively("--", openblas, "dgemm", 8).stderr and not os.listdir()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_program_keeps_its_streams_and_gets_a_signal_once(device):
    if device == "cuda":
        try:
            find_tool("nsys", "this test")
        except torchflops.TorchflopsError:
            pytest.skip("needs nsys")
    program = 'trap "echo caught; exit 7" TERM; read word; echo $word; while :; do sleep 0.1; done 2>/dev/null'
    command = [*COMMAND, "record", "--native", "--device", device, "--", "sh", "-c", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print("ready", file=process.stdin, flush=True)
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == ("caught\n", 7)
