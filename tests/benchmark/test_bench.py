import os
import shutil
from pathlib import Path

import pytest
import torch
from support import MPIRUN, TORCHRUN, h200, refused, run, run_json, run_python, script, since_torch_2_9

import torchflops


def bench(**options):
    return torchflops.bench("gemm.parquet", device="cpu", budget=0.05, overwrite=True, **options)


def test_analyze_reproduces_the_tables_and_counts_only_measured_calls():
    printed = run(
        "bench", "--device", "cpu", "--sizes", "32:64", "--cache", "warm,cold", "--budget", 0.05, "-o", "gemm.parquet"
    ).stdout
    assert run("analyze", "gemm.parquet").stdout == printed
    assert "warm cache" in printed and "cold cache" in printed and "BLAS" in printed and "largest square" in printed
    report = torchflops.analyze("gemm.parquet")
    rows = report.by("bench")
    assert set(rows[rows.skipped.notna()].precision) == {"tf32", "fp8"}
    timed = rows[rows.skipped.isna()]
    assert len(timed) == 20 and (timed.flops == 2 * timed.m**3).all() and (timed.best_us <= timed.median_us).all()
    assert timed.tflops.tolist() == pytest.approx((timed.flops / timed.median_us / 1e6).tolist())
    assert (
        report.by("launch").flops.sum() == (timed.flops * timed.repeats).sum()
        and len(report.by("launch")) == timed.repeats.sum()
    )
    errors = timed.groupby("precision").rel_error.max()
    assert errors["int8"] == 0 and errors["fp64"] < 1e-14 < errors["fp32"] < 1e-5 < errors["fp16"] < errors["bf16"]


def test_shapes_batches_transposes_alpha_and_beta():
    report = bench(shapes=["8x16x32", (1, 1, 1)], batch=[1, 3], layouts="nn,tt", alpha=2, beta=0.5, precisions="fp32")
    rows = report.by("bench")
    assert rows.flops.tolist() == [8192, 8192, 3 * 8192, 3 * 8192, 2, 2, 6, 6] and rows.rel_error.max() < 1e-5
    assert report.by("op").epilogue_flops.sum() == (3 * rows.batch * rows.m * rows.n * rows.repeats).sum()


def test_threads_get_speed_up_and_settings_are_restored():
    threads = torch.get_num_threads()
    report = bench(sizes=128, threads=[1, 2], precisions="fp32")
    one, two = report.by("bench").itertuples()
    assert two.speedup == pytest.approx(two.tflops / one.tflops) == two.efficiency_pct / 50
    assert torch.get_num_threads() == threads and report.plot("threads", "threads.png")


@pytest.mark.parametrize(
    "setting", ["torch.set_float32_matmul_precision('medium')", "torch.backends.fp32_precision = 'tf32'"]
)
@since_torch_2_9
def test_a_users_reduced_precision_does_not_leak_in_and_comes_back(setting):
    run_python(
        script(f"""
        import torch, torchflops
        {setting}
        backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
        before = [each.fp32_precision for each in backends]
        assert torchflops.bench(sizes=256, precisions="fp32", device="cpu").by("bench").rel_error[0] < 1e-5
        assert [each.fp32_precision for each in backends] == before
        """)
    )


def test_the_matmul_precision_does_not_leak_in_and_comes_back():
    run_python(
        script("""
        import torch, torchflops
        torch.set_float32_matmul_precision("medium")
        assert torchflops.bench(sizes=256, precisions="fp32", device="cpu").by("bench").rel_error[0] < 1e-5
        assert torch.get_float32_matmul_precision() == "medium"
        """)
    )


def test_a_repeated_list_adds_up():
    rows = run_json(
        "bench", "--sizes", 16, "--sizes", "24,32", "--precisions", "fp32", "--budget", 0.01, "--device", "cpu"
    )
    assert [row["n"] for row in rows] == [16, 24, 32]


def test_a_size_that_does_not_fit_is_skipped_and_the_sweep_goes_on():
    rows = bench(sizes=[3_000_000, 16], precisions="fp64").by("bench")
    assert f"needs {24 * 3_000_000**2:,} bytes" in rows.skipped[0] and rows.tflops[1] > 0


@pytest.mark.parametrize("fault", ["out.mul_(1.01)", "out[3, 5].fill_(float('nan'))"])
def test_a_wrong_result_fails_the_run_and_gets_no_throughput(fault):
    """A faulty GEMM library cannot be had, so torch's product is spoiled after the fact."""
    script(
        f"""
        import torch
        right = torch.matmul
        torch.matmul = lambda a, b, out: (right(a, b, out=out), {fault} if out.dtype == torch.float32 else None)
        """,
        "sitecustomize.py",
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])}
    rows = run_json("bench", "--device", "cpu", "--sizes", 200, "--precisions", "fp32,fp64", status=1, env=environment)
    assert [(row["wrong"], row["tflops"] is None) for row in rows] == [
        (True, True),
        (False, False),
    ]
    assert torchflops.analyze(next(Path().glob("gemm-*"))).by("precision").precision.tolist() == ["fp64"]


def test_a_gate_on_benchmarks_compares_calls_however_many_each_made():
    reports = [
        torchflops.bench(f"{budget}.parquet", device="cpu", sizes=256, precisions="fp32", budget=budget)
        for budget in (0.001, 0.2)
    ]
    result = run_json("compare", "0.001.parquet", "0.2.parquet")
    assert [result["before_busy_us"], result["after_busy_us"]] == [each.by("bench").median_us[0] for each in reports]


def test_two_benchmarks_are_compared_case_by_case():
    old, new = (
        torchflops.bench(f"{name}.parquet", device="cpu", sizes=64, precisions=["fp32", "fp64"], budget=0.01)
        for name in ("old", "new")
    )
    rows = torchflops.compare(old, new).by("shape").set_index("before_precision")
    medians = [each.by("bench").set_index("precision").median_us for each in (old, new)]
    assert rows.speedup.to_dict() == pytest.approx((medians[0] / medians[1]).to_dict())


def test_shapes_from_a_trace_are_its_heaviest():
    rows = bench(shapes_from=h200("gpt_train_fp32"), precisions="tf32").by("bench")
    heaviest = torchflops.analyze(h200("gpt_train_fp32")).by("shape").iloc[0]
    assert len(rows) == 5 and [heaviest.m, heaviest.n, heaviest.k] in rows[["m", "n", "k"]].values.tolist()


def test_measured_ceilings_give_a_cpu_its_peak():
    torchflops.bench("search.parquet", device="cpu", precisions="fp32", ceilings="cpu.toml")
    report = torchflops.analyze("search.parquet", hardware="cpu.toml")
    assert report.by("bench").query("mode == 'burst'").peak_pct.max() == pytest.approx(100, abs=0.01)
    assert "measured" in repr(report) and "bandwidth_gbs" in Path("cpu.toml").read_text()


def test_a_search_that_measured_no_peak_writes_no_device_file():
    with pytest.raises(torchflops.TorchflopsError, match=r"no peak was measured.*raise --budget"):
        torchflops.bench("search.parquet", device="cpu", precisions="fp32", ceilings="cpu.toml", budget=1e-6)
    assert not Path("cpu.toml").exists()


@pytest.mark.parametrize(
    "launcher",
    [
        [*TORCHRUN, "--no-python"],
        pytest.param(MPIRUN, marks=pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")),
    ],
    ids=["torchrun", "mpirun"],
)
def test_ranks_each_get_a_rate_and_share_one_gemm(launcher):
    rows = run_json("bench", "--device", "cpu", "--sizes", 129, "--precisions", "fp32", "-o", "job/", before=launcher)
    assert [(row["rank"], row["m"]) for row in rows] == [(0, 129), (0, 64), (1, 129), (1, 65)]
    (split,) = torchflops.analyze("job").summary["bench"]["split"]
    assert split["ranks"] == 2 and 0 < split["communication_pct"] < 100 and split["scaling_efficiency_pct"] > 0


@pytest.mark.parametrize(
    "option, value, cause",
    [
        ("--sizes", "1k", "whole number"),
        ("--sizes", "64:32", "FIRST:LAST"),
        ("--shapes", "4x5", "MxNxK"),
        ("--precisions", "fp12", "unknown precision"),
        ("--device", "cuda:99", "no cuda:99"),
    ],
)
def test_bad_options(option, value, cause):
    assert cause in refused("bench", option, value) and not os.listdir()
