import pytest
import torch
from support import run, run_json, run_python, script

import torchflops

pytestmark = pytest.mark.gpu


def needs_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the expected units are those of an H100 or H200")


def test_all_seven_precisions_run_on_their_units_and_analyze_agrees():
    needs_hopper()
    printed = run("bench", "--sizes", 1024, "-o", "gemm.parquet").stdout
    assert run("analyze", "gemm.parquet").stdout == printed
    rows = torchflops.analyze("gemm.parquet").by("bench").set_index("precision")
    assert rows.ran_as.tolist() == rows.index.tolist() == ["fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8"]
    assert rows.unit.tolist() == ["tensor_core", "cuda_core", *["tensor_core"] * 5]
    assert rows.rel_error[["int8", "fp32", "tf32", "bf16", "fp8"]].is_monotonic_increasing
    assert set(rows.flops) == {2**31} and rows.peak_pct.between(1, 110).all()


@pytest.mark.parametrize(
    "setting, reading",
    [
        ("torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cuda.matmul.allow_tf32"),
        ("torch.set_float32_matmul_precision('medium')", "torch.get_float32_matmul_precision()"),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", "torch.backends.cuda.matmul.fp32_precision"),
    ],
)
def test_the_users_tf32_setting_neither_leaks_in_nor_is_lost(setting, reading):
    needs_hopper()
    program = script(f"""
        import torch, torchflops
        {setting}
        before = {reading}
        assert torchflops.bench(sizes=512, precisions="fp32,tf32").by("bench").ran_as.tolist() == ["fp32", "tf32"]
        assert {reading} == before
    """)
    run_python(program)


def test_methods_shapes_and_transfers():
    rows = torchflops.bench(
        shapes="512x256x1024,1000000x1000000x16",
        precisions="bf16",
        cache="warm,cold",
        layouts="tn",
        batch=2,
        alpha=2,
        beta=0.5,
        transfers=True,
    ).by("bench")
    timed = rows[rows.skipped.isna()]
    assert len(timed) == 6 and set(timed.flops) == {2 * 2 * 512 * 256 * 1024}
    assert rows.skipped.dropna().str.contains("needs [0-9,]+ bytes").all()
    copying = timed[timed.transfer.notna()]
    assert (copying.end_to_end_tflops < copying.tflops).all() and (copying[["to_device_us", "to_host_us"]] > 0).all(
        axis=None
    )


def test_both_devices_side_by_side():
    rows = run_json("bench", "--device", "both", "--sizes", "16,1024", "--precisions", "fp32", "-o", "both.parquet")
    result = torchflops.analyze("both.parquet").summary["bench"]
    assert [row["unit"] for row in rows] == ["cpu", "cpu", "cuda_core", "cuda_core"]
    assert result["crossovers"][0]["gpu_faster_from"] in ("16x16x16", "1024x1024x1024")


def test_ceilings_become_a_device_file():
    rows = torchflops.bench("search.parquet", ceilings="gpu.toml", precisions="bf16").by("bench")
    assert set(rows.experiment) == {"ceiling", "fma", "bandwidth"} and rows.skipped.isna().all()
    assert rows.query("mode == 'sustained'").sm_clock_mhz.notna().all()
    again = torchflops.analyze("search.parquet", hardware="gpu.toml")
    assert again.summary["devices"][0]["peaks_measured"]
    assert again.by("bench").query("mode == 'burst'").peak_pct.max() == pytest.approx(100, abs=0.01)
