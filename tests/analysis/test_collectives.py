import pytest
from support import TORCHRUN, h200, loaded, run, saved, script

import torchflops

LATE_RANK = """
    import time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.Linear(256, 256, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        model(torch.ones(8 if dist.get_rank() else 2048, 256)).sum().backward()
        time.sleep(0.2 * dist.get_rank())
        dist.all_reduce(model.weight.grad)
        dist.all_gather([torch.empty(100), torch.empty(100)], torch.ones(100))
        optimizer.step()
    dist.destroy_process_group()
"""


def nccl_job(late_us, **arguments):
    """A real trace for each rank, in which GELU's kernels stand in for a collective that takes 100 µs."""
    for rank, late in enumerate(late_us):
        document = loaded(h200("gpt_train")) | {"distributedInfo": {"rank": rank, "world_size": len(late_us)}}
        for event in document["traceEvents"]:
            if event.get("cat") == "kernel" and "GeluBackward" in event["name"]:
                event |= {
                    "name": "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)",
                    "dur": 100 + max(late_us) - late,
                }
                event["args"] |= {"Group size": len(late_us), "dtype": "BFloat16"} | arguments
        saved(document, f"job/rank{rank}.json")
    return torchflops.analyze("job")


def test_the_others_wait_for_the_late_rank_not_for_the_one_that_computes_most():
    run("record", "-o", "job/", *TORCHRUN, script(LATE_RANK))
    report = torchflops.analyze("job")
    assert report.summary["job"]["slowest_rank"] == 1 and "the others wait for rank 1" in repr(report)
    rows = report.by("collective").set_index("collective")
    assert rows.bytes.to_dict() == {"all_reduce": 4 * 256**2, "all_gather": 2 * 4 * 100}
    assert rows.wait_us["all_reduce"] > 4 * 100_000


@pytest.mark.parametrize(
    "name, sent, received, factor",
    [("allreduce", 1, 1, 1.5), ("_allgather_base", 0.25, 1, 0.75), ("_reduce_scatter_base", 1, 0.25, 0.75)],
)
def test_bus_bandwidth_is_taken_over_the_transfer_alone(name, sent, received, factor):
    sizes = {"In msg nelems": int(sent * 10**6), "Out msg nelems": int(received * 10**6)}
    report = nccl_job([0, 0, 900, 300], **sizes, **{"Collective name": name})
    (row,) = report.by("collective").itertuples()
    assert (row.bytes, row.ranks, row.launches) == (2 * 10**6, 4, 16)
    assert (row.transfer_us, row.wait_us, row.bus_gbs) == pytest.approx((1600, 4 * 2400, 20 * factor))
    assert report.by("rank").wait_us.tolist() == [3600, 3600, 0, 2400] and report.summary["job"]["slowest_rank"] == 2


def test_ranks_in_step_blame_nobody_and_one_rank_alone_knows_no_wait():
    assert not nccl_job([0, 0], **{"Collective name": "allreduce"}).summary["job"]["awaited"]
    alone = torchflops.analyze("job/rank0.json").by("collective")
    assert alone[["wait_us", "transfer_us", "bytes", "bus_gbs"]].isna().all(axis=None)
