import pandas as pd
import pytest
from support import DATA, ROOT, flops_by, h200, refused, run, run_json

import torchflops

TRAIN = ROOT / "traces" / "train_bf16.parquet"
BLOCK_FLOPS = 4 * (3 * 2 * 8192 * 12 * 1024**2 + 7 * 2 * 8 * 16 * 64 * (1024 * 1025 // 2))


@pytest.fixture(scope="module")
def report():
    return torchflops.analyze(TRAIN)


def test_modules_roll_up_and_say_what_is_their_own(report):
    own, rolled = (report.by("module", depth=depth).set_index("module") for depth in (None, 2))
    assert own.flops["blocks.7"] < own.total_flops["blocks.7"] == rolled.flops["blocks.7"] == BLOCK_FLOPS
    assert report.by("module", depth=1).set_index("module").flops["blocks"] == 8 * BLOCK_FLOPS
    assert "own FLOP" in run("analyze", TRAIN, "--by", "module").stdout


def test_a_table_folds_repeated_layers_and_data_does_not():
    options = "analyze", TRAIN, "--by", "module", "--depth", 3
    assert " blocks.*.mlp " in run(*options).stdout and " blocks.3.mlp " in run(*options, "--no-fold").stdout
    assert "blocks.3.mlp" in {row["module"] for row in run_json(*options)}
    assert "blocks.*.mlp" in {row["module"] for row in run_json(*options, "--fold")}


@pytest.mark.parametrize("views", [["module", "shape"], ["line", "phase"], ["step", "class"], ["rank", "precision"]])
def test_views_combine_and_still_add_up(report, views):
    table = report.by(views)
    for view in views:
        assert table.groupby(view).flops.sum().to_dict() == report.by(view).groupby(view).flops.sum().to_dict()
    assert len(run_json("analyze", TRAIN, "--by", ", ".join(views))) == len(table)


def test_a_view_that_cannot_be_given_is_refused_before_reading():
    assert "gap view cannot be combined" in refused("analyze", "absent.json", "--by", "module,gap")
    assert "needs --by module" in refused("analyze", "absent.json", "--by", "op", "--depth", 2)
    assert "unknown view 'lines'" in refused("analyze", "absent.json", "--by", "module,lines")


def test_a_stock_trace_gives_functions_and_classes_from_its_stacks():
    report = torchflops.analyze(h200("gpt_train_stacks"))
    lines = report.by("line")
    assert lines.line.str.match(r".*workloads.py:\d+$").all() and lines.function[0] == "forward"
    assert flops_by(report, "class").keys() == {"Linear", "Block"}
    assert "with_stack=True" in run("analyze", h200("gpt_train"), "--by", "line").stdout


@pytest.mark.parametrize(
    "trace", [TRAIN, *map(h200, ("gpt_train", "gpt_compiled", "resnet_train", "attention"))], ids=str
)
def test_memory_bound_kernels_have_bytes(trace):
    launches = torchflops.analyze(trace).by("launch")
    bound = launches[launches.category.isin(["elementwise", "reduction and norm"])]
    assert bound.duration_us[bound.bytes.isna()].sum() < 0.01 * bound.duration_us.sum()
    assert bound.bandwidth_pct.dropna().tolist() == pytest.approx((bound.gbs.dropna() / 48).tolist())


def test_lists_of_tensors_are_sized_by_their_kernels(report):
    moved = report.by("op").set_index("op").bytes
    weights = 2 * 32768 * 1024 + 8 * (12 * 1024**2 + 13 * 1024)
    assert moved["aten::_fused_adamw_"] == pytest.approx(4 * 7 * 4 * weights)
    assert moved["aten::cat"] == 4 * 8 * 2 * 2 * 3 * 8192 * 1024


def test_a_stock_traces_long_lists_are_sized_by_the_models_weights():
    launches = torchflops.analyze(h200("resnet_train")).by("launch")
    counted = pd.read_csv(DATA / "h200" / "resnet_train.expected.csv")[["correlation", "dram_bytes"]]
    rows = launches.merge(counted).query("op == 'aten::_foreach_addcdiv_'")
    assert 1 <= rows.bytes.sum() / rows.dram_bytes.sum() < 1.2  # the cache keeps some writes


def test_a_copy_from_the_host_is_not_held_against_the_memorys_bandwidth():
    copies = torchflops.analyze(h200("transfers")).by("kernel").query("kernel.str.contains('HtoD')")
    assert copies.gbs.notna().all() and copies.bandwidth_pct.isna().all()


def test_the_roofline_shows_memory_bound_kernels_below_the_slope(report):
    (points,) = report.plot().axes[0].collections
    shares = [1000 * y / x / 4800 for x, y in points.get_offsets()]
    assert shares[0] == pytest.approx(report.by("op").set_index("op").bandwidth_pct["aten::_fused_adamw_"] / 100, 0.01)


def test_the_first_screen_leads_with_the_rate_and_keeps_caveats_where_they_apply():
    printed = run("analyze", TRAIN).stdout
    parts = " Rate ", " MFU ", "Arithmetic kernels", "Where a step's time goes", "What to change"
    assert sorted(parts, key=printed.index) == list(parts) and "causal" in printed and "Coverage" not in printed
    assert "causal" not in run("analyze", h200("resnet_train")).stdout
    step = run_json("analyze", TRAIN)["steps"]
    assert 100 * step["model_tflops"] / step["mfu_peak_tflops"] == pytest.approx(step["mfu_pct"])


def test_a_cpus_rates_get_a_unit_of_their_size(recorded):
    import torch

    printed = repr(recorded(lambda: torch.ones(8, 8) @ torch.ones(8, 8)))
    assert "TFLOP/s" not in printed and "e-0" not in printed and "FLOP/s" in printed


def test_a_benchmark_gives_the_speed_up_at_each_size():
    rows = torchflops.analyze(ROOT / "traces" / "gemm.parquet").by("bench").set_index(["precision", "n"])
    assert rows.speedup_over_fp32["tf32", 512] == pytest.approx(1.47, abs=0.01)
    assert rows.speedup_over_fp32["fp8", 4096] == rows.tflops["fp8", 4096] / rows.tflops["fp32", 4096]
