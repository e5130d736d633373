"""Real H200 traces against what the hardware counters saw in the same kernels."""

import pandas as pd
import pytest
from support import DATA, GEMMS, h200, run_json

import torchflops

WORKLOADS = sorted(path.name.removesuffix(".expected.csv") for path in (DATA / "h200").glob("*.expected.csv"))


def beside_counters(name):
    expected = pd.read_csv(DATA / "h200" / f"{name}.expected.csv")
    return expected.merge(
        torchflops.analyze(h200(name)).by("launch"), on="correlation", suffixes=("_right", ""), validate="1:1"
    )


@pytest.mark.parametrize("name", WORKLOADS)
def test_flops_unit_and_precision(name):
    both = beside_counters(name)
    main = both[both.unit_right.notna()]
    assert main[["unit", "precision"]].values.tolist() == main[["unit_right", "precision_right"]].values.tolist()
    assert main.flops.tolist() == main.flops_right.tolist()
    calls = both.groupby("op_id").agg({"flops": "sum", "flops_right": "sum", "tolerance": "first"})
    assert ((calls.flops - calls.flops_right).abs() <= calls.tolerance * calls.flops_right).all()


def test_padding_is_estimated_from_the_tile():
    both = pd.concat(map(beside_counters, WORKLOADS))
    gemms = both[
        both.unit_right.notna()
        & both.op.str.contains("^aten::.*(?:mm|mv)")
        & both.kernel.str.contains("nvjet|xmma|cutlass")
    ]
    close = (gemms.executed_flops / gemms.counted_flops - 1).abs().le(0.03).fillna(False)
    padded = gemms.counted_flops > 1.03 * gemms.flops_right
    print(
        f"within 3%: {close.sum()} of {len(close)}; of those padded by over 3%: {close[padded].sum()} of {padded.sum()}"
    )
    assert close.mean() >= 0.9 and close[padded].mean() >= 0.75


def test_nsight_computes_csv_is_a_trace():
    report = torchflops.analyze(DATA / "h200" / "gemm_precisions.ncu.csv")
    expected = pd.read_csv(DATA / "h200" / "gemm_precisions.expected.csv")
    launches = report.by("launch")
    assert launches.flops.tolist() == expected.counted_flops.tolist()
    assert launches[["unit", "precision"]].values.tolist() == expected[["unit", "precision"]].values.tolist()
    assert launches.bytes.tolist() == expected.dram_bytes.tolist() and set(launches.flops_basis) == {"counted"}
    assert report.summary["totals"]["idle_pct"] is None and report.summary["steps"] is None


def test_the_default_report_compares_units_on_equal_shapes():
    rows = {row["precision"]: row for row in run_json("analyze", GEMMS)["precision"] if row["flops"]}
    launches = beside_counters("gemm_precisions").set_index("label_right").duration_us
    assert rows["bf16"]["speedup"] == pytest.approx(launches["fp32"] / launches["bf16"], rel=0.02)
    assert rows["tf32"]["peak_pct"] == pytest.approx(100 * rows["tf32"]["tflops"] / 494.7)
    assert sum(row["flops_pct"] for row in rows.values()) == pytest.approx(100)
    assert all(row["speedup"] is None for row in torchflops.analyze(h200("resnet_train")).summary["precision"])
