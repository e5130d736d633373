"""Three training steps under emit_nvtx, for Nsight Systems."""

import torch
import torch.nn.functional as F
from torch import nn

conv, linear = nn.Conv2d(8, 16, 3, stride=2).cuda(), nn.Linear(256, 768).cuda()
optimizer = torch.optim.AdamW([*conv.parameters(), *linear.parameters()])
image, x = torch.randn(4, 8, 33, 33, device="cuda"), torch.randn(4, 128, 256, device="cuda", requires_grad=True)


def step():
    with torch.autocast("cuda", torch.bfloat16):
        q, k, v = linear(x).view(4, 128, 3, 4, 64).permute(2, 0, 3, 1, 4)
        loss = F.scaled_dot_product_attention(q, k, v, is_causal=True).sum() + conv(image).sum()
    (loss + (x @ x.mT).sum()).backward()
    optimizer.step()
    optimizer.zero_grad()


step()
torch.cuda.synchronize()
with torch.autograd.profiler.emit_nvtx(record_shapes=True):
    torch.cuda.profiler.start()
    for _ in range(3):
        with torch.cuda.nvtx.range("my step"):
            step()
    torch.cuda.synchronize()
