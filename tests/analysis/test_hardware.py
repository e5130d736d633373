from math import log2
from pathlib import Path

import pytest
from support import GEMMS, edited, loaded, refused, run, run_json, saved

import torchflops
from torchflops.analysis.devices.choice import choose_hardware
from torchflops.analysis.devices.hardware import identify, known_hardware
from torchflops.trace.metadata import Gpu

CLEAN = 'name = "Lab card"\nbandwidth_gbs = 1000\n\n[tensor_core]\nbf16 = 900\n\n[cuda_core]\nfp32 = 60.5\n'


def peaks(trace, **options):
    rows = torchflops.analyze(trace, **options).by("precision").dropna(subset="peak_tflops")
    return dict(zip(rows.precision, rows.peak_tflops, strict=True))


@pytest.mark.parametrize(
    "name, sms, capability, gib, bf16",
    [
        ("NVIDIA H20", 78, (9, 0), 96, 148),
        ("NVIDIA A10G", 80, (8, 6), 24, 70),
        ("GeForce RTX 3090", 82, (8, 6), 24, 71),
        ("AMD Radeon Graphics", 104, (9, 0), 64, 181),
        ("", 304, (9, 4), 192, 1307.4),
        ("AMD Instinct MI250X/MI250", 110, (9, 0), 64, 191.5),
        ("NVIDIA GB300", 152, (10, 3), 277, 2500),
        ("NVIDIA GB10", 48, (12, 1), 120, 125),
        ("NVIDIA A800-SXM4-80GB", 108, (8, 0), 79, 312),
        ("NVIDIA H20-3e", 78, (9, 0), 140, 148),
        ("NVIDIA L20", 92, (8, 9), 44, 119.5),
        ("NVIDIA RTX A5000", 64, (8, 6), 24, 111.1),
        ("NVIDIA GeForce RTX 3080", 68, (8, 6), 10, 59.5),
        ("NVIDIA GeForce RTX 3080", 70, (8, 6), 12, 61.3),
        ("NVIDIA GeForce RTX 4090 D", 114, (8, 9), 24, 147.1),
        ("NVIDIA GeForce RTX 5070 Ti", 70, (12, 0), 16, 87.9),
        ("AMD Instinct MI300X HF", 304, (9, 4), 192, 1307.4),
        ("AMD Instinct MI350X", 256, (9, 5), 288, 2306.9),
        ("AMD Instinct MI355X VF", 256, (9, 5), 288, 2516.6),
        ("Radeon RX 7900 XTX", 48, (11, 0), 24, 122.8),
        ("AMD Radeon Graphics", 32, (12, 0), 32, 191.4),
        ("AMD Radeon Graphics", 256, (9, 5), 288, None),
        ("NVIDIA H100", 132, (9, 0), 80, None),
        ("NVIDIA H200", 60, (9, 0), 70, None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 76, (8, 9), 16, None),
        ("", 132, (9, 0), 141, None),
    ],
)
def test_a_device_matches_by_its_whole_name_and_size(name, sms, capability, gib, bf16):
    device = {
        "id": 0,
        "name": name,
        "numSms": sms,
        "computeMajor": capability[0],
        "computeMinor": capability[1],
        "totalGlobalMem": gib << 30,
    }
    trace = edited(GEMMS, deviceProperties=[device])
    assert peaks(trace).get("bf16") == bf16
    report = torchflops.analyze(trace)
    assert report.by("precision").tflops.max() > 1000 and ("--hardware" in repr(report).split("What to change")[0]) == (
        bf16 is None
    )


@pytest.mark.parametrize("mib, bandwidth", [(7966, 240), (12042, 360), (None, None)])
def test_memory_tells_two_cards_of_one_name_and_size_apart(mib, bandwidth):
    found = identify(Gpu(index=0, name="NVIDIA GeForce RTX 3060", sm_count=28, memory_bytes=mib and mib << 20))
    assert (found and found.bandwidth_gbs) == bandwidth


def test_tensor_peaks_are_a_power_of_two_for_each_sm_and_clock():
    for each in known_hardware():
        for key in ("tf32", "fp16", "fp16_accumulate", "bf16", "fp8", "fp8_block_scaled"):
            if each.tensor_clock_mhz and (peak := each.tflops.get(("tensor_core", key))):
                rate = peak * 1e6 / each.sm_count / each.tensor_clock_mhz
                assert rate == pytest.approx(2 ** round(log2(rate)), rel=0.025), (each.model, key)


def test_rocm_may_number_its_devices_otherwise():
    assert peaks(edited(GEMMS, deviceProperties=[loaded(GEMMS)["deviceProperties"][0] | {"id": 2}]))["bf16"] == 989.4


@pytest.mark.parametrize(
    "kernel, peak", [("ampere_h16816gemm_128x128_nn", 330.3), ("ampere_fp16_s16816gemm_fp16_128x128_nn", 165.2)]
)
def test_geforce_fp16_depends_on_the_accumulator(kernel, peak):
    document = loaded(GEMMS)
    for event in document["traceEvents"]:
        event["name"] = kernel if "_hsh_" in event["name"] else event["name"]
    assert peaks(saved(document), hardware="rtx 4090")["fp16"] == peak


MXFP8 = "cutlass3x_sm120_bstensorop_s16832gemm_block_scaled_ue8m0xe4m3_ue8m0xe4m3_f32_bf16_bf16_128x128x128_1x1x1_0_tnn"


@pytest.mark.parametrize(
    "kernel, hardware, peak",
    [
        (MXFP8, "RTX 5090", 838),
        ("nvjet_sm120_qqtst_mma_128x128x64_6_64x64x64_tmaAB_bz_TNNN", "RTX 5090", 838),
        (
            "sm89_xmma_gemm_e4m3bf16_e4m3f32_f32_tn_n_tilesize256x64x64_stage4_warpsize4x1x1_tensor16x8x32",
            "RTX 5090",
            419,
        ),
        (MXFP8, "RTX PRO 6000 Workstation", 1007.6),
        (MXFP8, "RTX 5090 D", None),
        (MXFP8, "card.toml", 700),
    ],
)
def test_geforce_fp8_depends_on_block_scaling(kernel, hardware, peak):
    Path("card.toml").write_text("[tensor_core]\nfp8 = 350\nfp8_block_scaled = 700\n")
    document = loaded(GEMMS)
    for event in document["traceEvents"]:
        event["name"] = kernel if "_qqtst_" in event["name"] else event["name"]
    assert peaks(saved(document), hardware=hardware).get("fp8") == peak


@pytest.mark.parametrize("mainloop, peak", [("BlockScaled", 838), ("BlockwiseScaling", 419)])
def test_blocks_scaled_in_software_get_the_plain_fp8_peak(mainloop, peak):
    kernel = f"cutlass::gemm::MainloopSm120TmaWarpSpecialized{mainloop}"
    assert choose_hardware("RTX 5090").peak("tensor_core", "fp8", kernel) == peak


def test_calc_allows_the_block_scaled_rate():
    result = run_json("calc", 8192, 8192, 8192, "--seconds", 1.7e-3, "--hardware", "RTX 5090", "--precision", "fp8")
    assert result["plausible"] and result["peak_tflops"] == 838


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "  \r\n"),
        CLEAN.replace("[tensor_core]", '["Tensor Cores"]')
        .replace("bf16", "BFloat16")
        .replace("60.5", '"60.5"  # measured'),
    ],
)
def test_a_typed_device_file_gives_the_same_peaks(typed):
    Path("card.toml").write_text(typed, encoding="utf-8", newline="")
    assert peaks(GEMMS, hardware="card.toml") == {"bf16": 900, "fp32": 60.5}


@pytest.mark.parametrize(
    "right, wrong, line",
    [
        ("60.5", "60,5", 8),
        ("900", "900 TFLOPS", 5),
        ("900", '"1,000"', 5),
        ("900", "-1", 5),
        ("900", "9.89e14", 5),
        ("bf16", "bf17", 5),
        ("bandwidth_gbs", "bandwith", 2),
        ("cuda_core", "cuda", 7),
    ],
)
def test_a_mistake_in_a_device_file_names_its_line(right, wrong, line):
    Path("card.toml").write_text(CLEAN.replace(right, wrong))
    assert f"line {line}" in refused("analyze", GEMMS, "--hardware", "card.toml")


def test_names_for_hardware():
    assert peaks(GEMMS, hardware="NVIDIA H100 80GB HBM3") == peaks(GEMMS, hardware="h200")
    assert "could be 'H100 SXM' or" in refused("analyze", GEMMS, "--hardware", "H100")
    assert "torchflops devices" in refused("analyze", GEMMS, "--hardware", "abacus")


def test_devices_lists_peaks_with_sources_and_leaves_unverified_ones_out():
    rows = {row["model"]: row for row in run_json("devices")}
    assert rows["A100 SXM 40GB"]["tensor_core_tf32_tflops"] == 156 and rows["A10G"]["tensor_core_int8_tflops"] is None
    assert all(row["sources"] for row in rows.values()) and "This machine" in run("devices").stdout


def test_calc_knows_that_memory_has_a_limit_too():
    result = run_json("calc", 1, 8192, 8192, "--seconds", 1e-6, "--hardware", "H200", "--precision", "bf16")
    assert not result["plausible"] and "GB/s" in result["warning"]


def test_calc():
    plain = run_json("calc", 4, 6, 5, "--seconds", 0.5)
    assert (plain["flops"], plain["epilogue_flops"], plain["flops_per_second"]) == (240, 0, 480)
    scaled = run_json("calc", 4, 6, 5, "--seconds", 0.5, "--alpha", 2, "--beta", 0.5)
    assert (scaled["flops"], scaled["epilogue_flops"], scaled["flops_per_second"]) == (240, 72, 624)
    assert "positive" in refused("calc", 4, 6, 5, "--seconds", 0)


@pytest.mark.parametrize("seconds, cause", [(3e-3, None), (4e-4, "TF32"), (1e-5, "asynchronous launch")])
def test_calc_calls_out_an_impossible_rate(seconds, cause):
    done = run("calc", 4096, 4096, 4096, "--seconds", seconds, "--hardware", "H200", "--precision", "fp32")
    assert cause in done.stderr if cause else not done.stderr
    assert ("not plausible" in done.stdout) == bool(cause)
