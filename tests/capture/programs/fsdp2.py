import tempfile

import torch
import torch.distributed as dist
from shared import report
from torch import nn
from torch.distributed.fsdp import fully_shard


def train(rank, meeting):
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.GELU()) for _ in range(3)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(8):
        loss = model(torch.randn(4, 16) + rank).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    report(losses, rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (f"{folder}/meeting",), nprocs=2)
