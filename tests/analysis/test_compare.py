import pytest
from support import DATA, GEMMS, ROOT, edited, h200, loaded, refused, run, run_json, saved, script

import torchflops

EAGER, COMPILED = (ROOT / "traces" / f"train_{name}.parquet" for name in ("bf16", "compiled"))
SLEEPER = """
    import sys, time, torch
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(20):
        time.sleep(float(sys.argv[1]))
        model(torch.ones(8)).sum().backward()
        optimizer.step()
"""


def test_compare_lines_up_other_precisions_and_step_counts():
    document = loaded(h200("gpt_train_fp32"))
    second = next(
        e["ts"] for e in document["traceEvents"] if e["name"] == "ProfilerStep#2" and e["cat"] == "user_annotation"
    )
    document["traceEvents"] = [event for event in document["traceEvents"] if event["ts"] < second]
    for event in document["traceEvents"]:
        if "_ffma_" in event["name"] and "split_k" not in event["name"]:
            event["name"], event["dur"] = (
                "sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32_warpgroupsize1x1x1",
                event["dur"] / 5,
            )
    faster = saved(document)
    result = run_json("compare", h200("gpt_train_fp32"), faster, "--max-slowdown", 5)
    moved = [
        row for row in result["operators"] if row["op"] == "aten::addmm" and row["moved"] == "cuda_core -> tensor_core"
    ]
    assert moved and all(row["before_calls"] == row["after_calls"] and row["speedup"] > 4 for row in moved)
    assert result["per"] == "step" and result["slowdown_pct"] < 0
    assert (
        "more than the 5% allowed"
        in run("compare", faster, h200("gpt_train_fp32"), "--max-slowdown", 5, status=1).stderr
    )


def test_compare_follows_work_into_another_operator():
    document = loaded(GEMMS)
    for event in document["traceEvents"]:
        event["name"] = event["name"].replace("aten::_int_mm", "aten::bmm")
    rows = run_json("compare", GEMMS, saved(document))["operators"]
    assert [(row["after_op"], row["speedup"]) for row in rows if row["op"] == "aten::_int_mm"] == [("aten::bmm", 1)]


def test_compare_pairs_by_operator_where_shapes_are_missing():
    rows = run_json("compare", h200("gpt_train"), h200("gpt_train_no_shapes"))["operators"]
    assert [row["speedup"] for row in rows if row["op"] == "aten::mm"] == [pytest.approx(1, abs=0.1)]


def test_a_gate_refuses_a_trace_that_lost_kernels():
    done = run(
        "compare", GEMMS, edited(GEMMS, lambda event: "nvjet" not in event["name"]), "--max-slowdown", 5, status=2
    )
    assert "kernels are missing" in done.stderr


def test_a_gate_fails_on_a_slower_step_with_the_same_work():
    for name, seconds in ("quick", 0.02), ("slow", 0.15):
        run("record", "--skip", 10, "--steps", 3, "-o", f"{name}.parquet", script(SLEEPER), seconds)
    assert "step time grew" in run("compare", "quick.parquet", "slow.parquet", "--max-slowdown", 300, status=1).stderr
    assert torchflops.compare("quick.parquet", "slow.parquet").slowdown_pct > 300
    assert torchflops.compare("slow.parquet", "slow.parquet").slowdown_pct == 0


def test_a_wait_in_the_loop_fails_a_gate_although_busy_time_is_the_same():
    comparison = torchflops.compare(
        *(DATA / "advised" / f"item_in_the_loop.{side}.parquet" for side in ("after", "before"))
    )
    assert abs(comparison.summary["busy_slowdown_pct"]) < 1 and comparison.slowdown_pct > 40
    assert comparison.summary["categories"][0]["category"] == "idle"


def test_a_step_that_the_profiler_stretched_is_not_judged():
    document = loaded(h200("gpt_train"))
    for event in document["traceEvents"]:
        if event["name"] == "ProfilerStep#2":
            event["dur"] *= 20
    result = run_json("compare", h200("gpt_train"), saved(document), "--max-slowdown", 1)
    assert result["step_slowdown_pct"] > 100 and result["step_noise_pct"] is None and result["slowdown_pct"] == 0


@pytest.mark.parametrize(
    "before, after",
    [
        (EAGER, COMPILED),
        (h200("gpt_train"), h200("gpt_compiled")),
        [DATA / "advised" / f"llama.{side}.parquet" for side in ("before", "after")],
    ],
)
def test_eager_and_compiled_line_up_and_nothing_is_lost(before, after):
    comparison = torchflops.compare(before, after)
    rows, ops = comparison.by("shape"), comparison.by("op")
    assert rows[["before_us", "after_us"]].notna().all(axis=None) and "memory-bound" in rows.op[0]
    assert (
        rows.query("before_flops > 0 and shape != 'several shapes'")
        .eval("after_flops / before_flops")
        .between(0.99, 1.01)
        .all()
    )
    assert (rows.before_us.sum(), rows.after_us.sum()) == pytest.approx((ops.before_us.sum(), ops.after_us.sum()))


def test_a_comparison_leads_with_the_step_and_its_categories_explain_it():
    printed, result = run("compare", EAGER, COMPILED).stdout, run_json("compare", EAGER, COMPILED)
    assert [line.split()[0] for line in printed.splitlines()[1:5]] == ["Step", "MFU", "Memory", "Busy"]
    explained = sum(row["change_us"] for row in result["categories"])
    assert explained == pytest.approx(result["after_step_us"] - result["before_step_us"], rel=0.01)
    assert result == torchflops.compare(torchflops.analyze(EAGER), COMPILED).summary


def test_compare_takes_views():
    rows = {
        row["module"]: row
        for row in run_json("compare", ROOT / "traces" / "train_fp32.parquet", EAGER, "--by", "module", "--depth", 1)
    }
    assert rows["head"]["before_flops"] == rows["head"]["after_flops"] == 3 * 2 * 8192 * 1024 * 32768
    assert rows["head"]["moved"] == "cuda_core -> tensor_core"
    assert "step view cannot be compared" in refused("compare", EAGER, COMPILED, "--by", "step")


def test_slowdown_pct_refuses_what_the_gate_refuses():
    with pytest.raises(torchflops.TorchflopsError, match="kernels are missing"):
        _ = torchflops.compare(GEMMS, edited(GEMMS, lambda event: "nvjet" not in event["name"])).slowdown_pct
