from pathlib import Path

import pytest
import torch
from support import ROOT, h200, refused, run, run_json

import torchflops

TRAIN = ROOT / "traces" / "train_bf16.parquet"


def test_the_same_gpu_changes_nothing():
    result = run_json("project", TRAIN, "--to", "H200")
    assert result["busy_low_us"] == pytest.approx(result["measured_busy_us"]) == result["busy_high_us"]
    assert result["step_us"] == pytest.approx(result["measured_step_us"])
    assert result["mfu_pct"] == pytest.approx(result["measured_mfu_pct"], rel=0.01)


def test_each_kernel_follows_its_own_bound():
    rows = torchflops.analyze(TRAIN).project("H100 SXM").by("op").set_index("op")
    assert rows.speedup["aten::mm"] == pytest.approx(1, abs=0.01) and rows.bound["aten::mm"] == "arithmetic"
    assert rows.speedup["aten::add_"] == pytest.approx(3350 / 4800, abs=0.02) and rows.bound["aten::add_"] == "memory"
    assert (rows.low_us <= rows.projected_us + 1e-6).all() and (rows.projected_us <= rows.high_us + 1e-6).all()


def test_a_faster_gpu_does_not_help_a_step_that_the_host_bounds():
    result = torchflops.analyze(h200("resnet_train")).project("B200").summary
    assert result["busy_us"] < result["measured_busy_us"] and result["host_bound"]
    assert result["step_us"] == pytest.approx(result["measured_step_us"], rel=0.02)
    assert result["step_low_us"] < 0.6 * result["step_us"]  # this host was slowed by the profiler


def test_memory_and_missing_precisions_are_told():
    printed = run("project", TRAIN, "--to", "T4").stdout
    assert (
        "fits: tensors took 7.47 GB" in printed
        and "no known bf16 peak, so that work is taken to run as fp16" in printed
    )
    Path("small.toml").write_text("bandwidth_gbs = 1000\nmemory_gb = 4\n[tensor_core]\nbf16 = 100")
    assert run_json("project", TRAIN, "--to", "small.toml")["memory_fits"] is False
    assert run_json("project", h200("gpt_train"), "--to", "T4")["memory_fits"] is None


def test_what_cannot_be_projected_is_refused(recorded):
    recorded(lambda: torch.ones(4, 4) @ torch.ones(4, 4))
    assert "has none" in refused("project", "run.parquet", "--to", "H200")
    assert "could be" in refused("project", TRAIN, "--to", "H100")
    assert "`bench`" in refused("project", ROOT / "traces" / "gemm.parquet", "--to", "H200")
