"""Stock traces from an H100 and an H200: what the join makes of graphs, templates, gaps and rarer operators."""

import re

import pytest
from support import DATA, GEMMS, edited, flops_by, h200, loaded, saved, total_flops

import torchflops
from torchflops.analysis.devices.kernels import classify


def stock(name):
    return torchflops.analyze(DATA / "stock" / f"{name}.json.gz")


def reasons(report):
    return [each["reason"] for each in report.summary["coverage"]["uncounted"]]


def test_rarer_operators():
    report = stock("operators")
    windowed = sum(min(query + 1, 32) for query in range(256))
    from_the_bottom = sum(range(193, 257))
    expected = {
        "lstm": 3 * 2 * 80 * 2 * 512 * ((64 + 128) + (256 + 128)),
        "lstm16": 3 * 2 * 80 * (512 * (64 + 32) + 128 * 32),
        "packed": 3 * 2 * 21 * 512 * (64 + 128),
        "window": 4 * 64 * 8 * windowed,
        "lowerright": 4 * 64 * 8 * from_the_bottom,
        "grouped3": 2 * 3 * 256 * 64 * 128,
        "rowwise": 2 * 256 * 128 * 64,
        "outdtype": 2 * 64 * 32 * 64,
        "int4": 2 * 16 * 256 * 64,
        "enc": 2 * 128 * 128 * (4 * 128 + 2 * 256) + 4 * 32 * 16 * 32 * 32,
        "cpu": 2 * 64**3,
    }
    found = flops_by(report, "label")
    assert {label: found[label] for label in expected} == expected
    assert not {"meta", "k0", "svd", "sparse"} & set(found)
    basis = report.by("label").set_index("label").flops_basis
    assert (
        basis[["varlen", "masked", "grouped"]].eq("upper_bound").all() and basis[["svd", "sparse"]].eq("unknown").all()
    )


def test_triton_templates_by_their_buffers():
    products = flops_by(stock("templates_mm"), "label") | flops_by(stock("templates_mm2"), "label")
    for label, flops in products.items():
        if sizes := [int(size) for word in label.split() if word[0].isdigit() for size in word.split("x")]:
            assert flops == 2 * sizes[0] * sizes[1] * sizes[2] * (sizes[3] if sizes[3:] else 1), label
    assert len(products) == 10 and "slice 512x384x128" not in products  # the buffer is larger than the operand
    assert flops_by(stock("templates_conv"), "label") == {
        "conv": 2 * (4 * 14 * 14) * (48 * 32 * 9),
        "conv1x1": 2 * (4 * 28 * 28) * (48 * 32),
        "grouped": 2 * (4 * 26 * 26) * (64 * 16 * 9),
        "conv3d": 2 * (2 * 600) * (32 * 16 * 27),
    }
    assert flops_by(stock("templates_flex"), "label") == {"causal": 14 * 64 * 16 * 512**2, "decode": 4 * 64 * 16 * 1024}


def test_graph_replays_count_and_their_capture_does_not():
    report = torchflops.analyze(h200("gpt_cuda_graph"))
    forward = 2 * 512 * 1024 * (2 * 12 * 1024 + 8192) + 2 * 4 * 64 * 32 * (256 * 257 // 2)
    assert total_flops(report) == 6 * forward and not report.notes


def test_a_replay_that_does_not_fit_its_capture_is_unknown():
    document = loaded(h200("gpt_cuda_graph"))
    for event in document["traceEvents"]:
        if event.get("cat") == "kernel" and "Gelu" in event["name"]:
            event["name"] = "nvjet_sm90_tst_64x8_64x16_1x4_h_bz_NNT"
    report = torchflops.analyze(saved(document))
    assert total_flops(report) is None and reasons(report) == ["graph replay not matched"]


def test_parallel_branches_of_a_graph_are_not_guessed():
    report = stock("graphs")
    assert flops_by(report, "label")["fork"] == 2 * (512**3 + 1024**3)  # the eager run alone
    assert reasons(report) == ["graph replay not matched"]


@pytest.mark.parametrize(
    "trace, keep, reason",
    [
        (h200("gpt_train_no_shapes"), lambda event: True, "no shapes recorded"),
        (
            h200("gpt_cuda_graph"),
            lambda event: event.get("cat") != "cpu_op" and not re.search("Capture|LaunchKernel", event["name"]),
            "graph captured elsewhere",
        ),
        (GEMMS, lambda event: event.get("cat") == "kernel", "launched before the trace began"),
        (GEMMS, lambda event: "Launch" not in event["name"], "launch not recorded"),
        (GEMMS, lambda event: event.get("cat") != "cpu_op", "no operators recorded"),
        (GEMMS, lambda event: event.get("cat") in ("cpu_op", "user_annotation"), "kernel capture failed or was off"),
    ],
)
def test_what_cannot_be_counted_is_unknown_with_its_reason(trace, keep, reason):
    report = torchflops.analyze(edited(trace, keep))
    assert total_flops(report) is None and reasons(report) == [reason]
    assert (
        report.by("step").mfu_pct.isna().all() and report.by("op").query("flops_basis == 'unknown'").flops.isna().all()
    )
    assert reason in " ".join(repr(report).split())


def test_a_launch_that_kineto_has_no_name_for_still_links():
    document = loaded(GEMMS)
    for event in document["traceEvents"]:
        event["name"] = event["name"].replace("cudaLaunchKernelExC", "INVALID")
    assert total_flops(torchflops.analyze(saved(document))) == total_flops(torchflops.analyze(GEMMS))


def test_a_gpu_trace_without_kernels_says_so():
    assert (
        "kernel capture failed or was off"
        in torchflops.analyze(edited(GEMMS, lambda event: event.get("cat") != "kernel")).notes[0]
    )


@pytest.mark.parametrize("lost", [("kernel",), ("kernel", "cuda_runtime", "cuda_driver", "gpu_memset")])
def test_a_full_buffer_withholds_mfu_and_idle_time(lost):
    kernels = sorted(event["ts"] for event in loaded(GEMMS)["traceEvents"] if "Launch" in event["name"])
    report = torchflops.analyze(edited(GEMMS, lambda event: event.get("cat") not in lost or event["ts"] < kernels[-3]))
    assert "buffer filled" in report.notes[0] and "cpu" not in set(report.by("launch").kind)
    assert report.by("step").mfu_pct.isna().tolist()[-1] and report.summary["totals"]["idle_pct"] is None


def test_a_step_ends_when_its_gpu_work_does():
    """The host is made to run ahead: its spans end early and the device's work stays where it was."""
    document = loaded(GEMMS)
    origin = min(event["ts"] for event in document["traceEvents"] if event["name"] == "ProfilerStep#1")
    for event in document["traceEvents"]:
        if event.get("cat") in ("cpu_op", "user_annotation", "cuda_runtime", "cuda_driver"):
            event["ts"], event["dur"] = origin + (event["ts"] - origin) / 4, event["dur"] / 4
    steps = torchflops.analyze(saved(document)).by("step")
    assert steps.step_us.tolist() == pytest.approx(torchflops.analyze(GEMMS).by("step").step_us.tolist(), rel=0.01)
    assert steps.mfu_pct.tolist() == pytest.approx((100 * steps.flops / steps.step_us / 989.4e6).tolist())


def test_overlap_counts_once_and_a_collective_keeps_what_compute_did_not_hide():
    document = loaded(GEMMS)
    last = max(
        (event for event in document["traceEvents"] if event.get("cat") == "kernel"), key=lambda event: event["ts"]
    )
    collective = {
        "name": "ncclDevKernel_AllReduce_Sum_bf16_RING_LL",
        "dur": last["dur"] + 100,
        "args": {"device": 0, "stream": 20},
    }
    document["traceEvents"].append(last | collective)
    before, after = (torchflops.analyze(each).by("category").set_index("category") for each in (GEMMS, saved(document)))
    assert after.busy_us["collectives"] == pytest.approx(100, abs=0.01)
    assert after.busy_us["matmul"] == pytest.approx(before.busy_us["matmul"])


def test_module_frames_and_memory_events_of_a_stock_trace():
    report = torchflops.analyze(h200("gpt_train_stacks"))
    head = report.by("module").set_index("module").filter(regex=r"^Sequential_0\.Linear_\d+$", axis=0).iloc[0]
    assert (head.forward_flops, head.backward_flops) == (2 * 8192 * 1024 * 8192, 4 * 8192 * 1024 * 8192)
    assert report.by("phase").set_index("phase").duration_us[["forward", "backward", "optimizer"]].gt(0).all()
    allocated = [
        e["args"]["Total Allocated"]
        for e in loaded(h200("gpt_train_stacks"))["traceEvents"]
        if e["name"] == "[memory]" and e["args"]["Device Type"] == 1
    ]
    assert report.summary["memory"]["peak_allocated_bytes"] == max(allocated)


def test_bytes_of_memory_bound_operators_and_copies():
    assert set(torchflops.analyze(h200("gpt_train")).by("launch").query("op == 'aten::gelu'").bytes) == {
        2 * 8192 * 4096 * 2
    }
    report = torchflops.analyze(h200("transfers"))
    assert report.by("category").set_index("category").bytes["copies"] == 12 * 4096**2 * 4
    assert report.summary["totals"]["tflops_with_copies"] < report.summary["totals"]["tflops_without_copies"] / 2


@pytest.mark.parametrize(
    "name, unit, precision",
    [
        ("nvjet_sm120_tst_96x96_32x9_1x1_h_bz_TNN", "tensor_core", "bf16"),
        ("nvjet_sm100_oohsh_128x256_256x5_2x2_2cta_h_bz_Avec16UE4M3_Bvec16UE4M3_TNT", "tensor_core", "fp4"),
        ("nvjet_sss_tf32_128x256_TNT", "tensor_core", "tf32"),
        ("volta_h884gemm_128x256_ldg8_nn", "tensor_core", "fp16"),
        ("volta_dgemm_128x64_nn", "cuda_core", "fp64"),
        ("ampere_gcgemm_64x64_nt", "cuda_core", "fp32"),
        ("sm140_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize8x8x8_ffma_execute_kernel", "cuda_core", "fp32"),
        ("cutlass3x_sm100_bstensorop_gemm_ue8m0xe4m3_ue8m0xe4m3_f32_bf16_128x128x128", "tensor_core", "fp8"),
        ("Cijk_Alik_Bljk_SB_Bias_MT64x16x32_MI16x16x1_SN", "tensor_core", "fp32"),
        ("Cijk_Alik_Bljk_S_MX_B_MT64x16x32_MI16x16x1_SN", "tensor_core", "tf32"),
        ("Cijk_Ailk_Bljk_DB_MT64x64x8_SN_MIAV0", "cuda_core", "fp64"),
        ("fmha_cutlassF_f32_aligned_64x64_rf_sm70", "cuda_core", "fp32"),
        ("brand_new_gemm_for_fp16", None, "fp16"),
    ],
)
def test_kernel_names_by_their_scheme(name, unit, precision):
    assert classify(name)[1:2] + classify(name)[3:5] == ("math", unit, precision)


@pytest.mark.parametrize(
    "name",
    [
        "fbgemm_gpu::permute_kernel<float>(int)",
        "split_embedding_backward_adagrad",
        "vllm::reshape_and_cache_flash_kernel<int>",
    ],
)
def test_names_that_only_look_like_arithmetic(name):
    assert classify(name).role == "helper"


def test_an_unrecognised_kernel_keeps_its_flops_but_gets_no_unit_or_peak():
    document = loaded(GEMMS)
    for event in document["traceEvents"]:
        event["name"] = "mystery" if "nvjet_sm90_tst" in event["name"] else event["name"]
    row = torchflops.analyze(saved(document)).by("kernel").set_index("kernel").loc["mystery"]
    assert (row.flops, row.unit, row.precision) == (4 * 4096**3, "unknown", "unknown") and row.isna().peak_pct
