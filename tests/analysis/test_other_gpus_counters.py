"""Counters of GPUs that the samples are not from, under the names that `ncu --query-metrics --chip` lists."""

import pandas as pd
import pytest

import torchflops

TENSOR, THREAD = "sm__ops_path_tensor_src_{}.sum".format, "smsp__sass_thread_inst_executed_op_{}_pred_on.sum".format
PIPE, GEMM = "sm__inst_executed_pipe_tensor.sum", 2 * 4096**3


def launches(*kernels, name="kernel"):
    fixed = {"Process ID": 1, "Kernel Name": name, "Device": 0, "Stream": 7, "Grid Size": "(1, 1, 1)"}
    fixed |= {"Block Size": "(32, 1, 1)", "gpu__time_duration.sum": 1000, THREAD("fmul"): 17}
    rows = [{"ID": number} | fixed | each for number, each in enumerate(kernels)]
    pd.DataFrame([{"gpu__time_duration.sum": "ns"}, *rows], dtype=object).to_csv("ncu.csv", index=False)
    return torchflops.analyze("ncu.csv").by("launch")


@pytest.mark.parametrize(
    "counters, unit, precision, flops",
    [
        ({TENSOR("fp16_bf16_tf32_dst_fp32"): GEMM, TENSOR("fp16_dst_fp16"): 0}, "tensor_core", "fp16", GEMM),
        (
            {TENSOR("fp16_bf16_tf32_dst_fp32"): GEMM, TENSOR("fp16_dst_fp32"): 0, TENSOR("bf16_dst_fp32"): GEMM},
            "tensor_core",
            "bf16",
            GEMM,
        ),
        (
            {TENSOR("fp4_fp6_fp8_dst_fp32"): GEMM, TENSOR("fp4_fp6_fp8_dst_fp32_realtime"): GEMM},
            "tensor_core",
            "fp8",
            GEMM,
        ),
        ({TENSOR("fp4_fp6_dst_fp16"): GEMM, TENSOR("fp8_dst_fp32"): GEMM}, "tensor_core", "fp8", 2 * GEMM),
        ({TENSOR("fp4_dst_fp32"): GEMM, TENSOR("fp64"): "n/a"}, "tensor_core", "fp4", GEMM),
        ({THREAD("ffma2"): 1000, THREAD("fadd2"): 100, THREAD("fmul2"): 10}, "cuda_core", "fp32", 4237),
        ({PIPE: 1, THREAD("hfma"): 32}, "cuda_core", "fp32", 17),
    ],
)
def test_each_generations_counters(counters, unit, precision, flops):
    assert launches(counters)[["unit", "precision", "flops"]].values.tolist() == [[unit, precision, flops]]


def test_tensor_work_that_no_counter_saw_is_unknown():
    assert launches({PIPE: 10**6, TENSOR("int8"): 0}).flops.isna().all()
    assert launches({TENSOR("int8"): 0}, name="turing_fp16_s1688gemm_fp16_128x128_ldg8_f2f_nn").flops.isna().all()


def test_a_cell_that_is_not_available_costs_only_its_own_kernel():
    good = {TENSOR("fp64"): GEMM}
    flops = launches(good, {TENSOR("fp64"): "n/a"}, good | {"gpu__time_duration.sum": "n/a"}).flops
    assert flops.fillna(-1).tolist() == [GEMM, -1]
