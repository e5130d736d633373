"""Declares the same FLOPs for two kernels. One never uses its loop's result, so the compiler deletes the loop."""

import cupy
import torch

import torchflops

SOURCE = """extern "C" __global__ void %s(float* out, float x) {
    float sum = threadIdx.x;
    for (int i = 0; i < 10000; i++) sum = fmaf(sum, x, sum);
    out[blockIdx.x * blockDim.x + threadIdx.x] = %s;
}"""
out = cupy.empty(4224 * 256, cupy.float32)
for name, stored in (("kept", "sum"), ("deleted", "x")):
    with torchflops.region(name, flops=20000 * out.size, precision="fp32"):
        cupy.RawKernel(SOURCE % (name, stored), name)((4224,), (256,), (out, cupy.float32(1e-6)))

row, weights = torch.ones(1, 4096).to("cuda", torch.bfloat16), torch.ones(4096, 4096).to("cuda", torch.bfloat16)
(row @ weights).cpu()
