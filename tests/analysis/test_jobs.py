import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pytest
from pandas.testing import assert_frame_equal
from support import (
    DATA,
    GEMMS,
    IMPORT_FLOPS,
    MPIRUN,
    TORCHRUN,
    edited,
    flops_by,
    h200,
    loaded,
    refused,
    run,
    run_json,
    saved,
    script,
    total_flops,
)

import torchflops

UNEVEN = """
    import os, torch
    rank = int(os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)
    torch.ones(4, 5) @ torch.ones(5, 6 * (rank + 1))
"""


def torchrun(*arguments):
    subprocess.run([*TORCHRUN, "-m", "torchflops", *arguments], check=True, capture_output=True, timeout=200)


def job_of(ranks, world_size, trace=GEMMS):
    base_ns = loaded(trace)["baseTimeNanoseconds"]
    for rank in ranks:
        edited(
            trace,
            name=f"job/rank{rank}.json",
            distributedInfo={"rank": rank, "world_size": world_size},
            baseTimeNanoseconds=base_ns + rank * 10**12,
        )
    return "job"


def test_torchrun_writes_a_file_for_each_rank_and_a_leftover_is_named():
    for folder in ("old/", "run/"):
        torchrun("record", "-o", folder, script(UNEVEN))
    assert flops_by(report := torchflops.analyze("run"), "rank") == {0: 240, 1: 480} and report.summary["complete"]
    shutil.copy("old/rank1.parquet", "run")
    report = torchflops.analyze("run")
    assert flops_by(report, "rank") == {0: 240} and not report.summary["complete"]
    assert "missing rank 1" in report.notes[0] and "another run: run/rank1.parquet" in report.notes[1]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun_ranks_do_not_collide_on_one_name():
    run("record", "-o", "run.parquet", script(UNEVEN), before=MPIRUN)
    report = torchflops.analyze("run.rank*.parquet")
    assert flops_by(report, "rank") == {0: 240, 1: 480} and not report.notes


@pytest.mark.parametrize(
    "variables, name",
    [({"PMI_RANK": "3", "PMI_SIZE": "4"}, "rank3"), ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4"}, "rank2")],
)
def test_mpich_and_slurm_name_the_rank(variables, name):
    run("record", "-o", "run/", script(UNEVEN), env=os.environ | variables)
    assert os.listdir("run") == [f"{name}.parquet"]


def test_sharded_tensors_count_each_ranks_own_share():
    program = script("""
        import torch, torch.distributed as dist
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2,))
        rows = distribute_tensor(torch.ones(8, 16), mesh, [Shard(0)])
        rows @ distribute_tensor(torch.ones(16, 32), mesh, [Replicate()])
        dist.destroy_process_group()
    """)
    torchrun("record", "-o", "run/", program)
    assert flops_by(torchflops.analyze("run"), "rank") == dict.fromkeys((0, 1), 2 * 4 * 16 * 32 + IMPORT_FLOPS)


def test_a_job_aggregates_though_its_clocks_disagree():
    alone, job = torchflops.analyze(GEMMS).summary, run_json("analyze", job_of(range(3), 3))
    assert job["complete"] and job["totals"]["flops"] == 3 * alone["totals"]["flops"]
    assert job["totals"]["wall_tflops"] == pytest.approx(3 * alone["totals"]["wall_tflops"])
    assert job["findings"][0]["estimated_saving_us"] == pytest.approx(alone["findings"][0]["estimated_saving_us"])
    assert job["steps"]["mfu_pct"] == pytest.approx(alone["steps"]["mfu_pct"])
    assert (
        torchflops.analyze("job").by("launch", step=1).groupby("rank").flops.sum().tolist()
        == [alone["totals"]["flops"] // 2] * 3
    )


def test_the_slowest_rank_and_unlike_gpus():
    job_of([0], 2)
    document = loaded(GEMMS) | {"distributedInfo": {"rank": 1, "world_size": 2}}
    document["deviceProperties"][0] |= {"name": "NVIDIA H100 PCIe", "numSms": 114}
    for event in document["traceEvents"]:
        if "nvjet_sm90_tst" in event["name"]:
            event["dur"] += 1
    saved(document, "job/rank1.json")
    report = torchflops.analyze("job")
    assert report.summary["job"]["slowest_rank"] == 1 and report.summary["steps"]["mfu_peak_tflops"] == 989.4 + 756
    assert sorted(report.by("precision").query("precision == 'bf16'").peak_tflops) == [756, 989.4]


def test_two_gpus_in_one_process_each_have_their_peak():
    document = loaded(GEMMS)
    document["deviceProperties"].append(document["deviceProperties"][0] | {"id": 1, "name": "NVIDIA H100 NVL"})
    next(event for event in document["traceEvents"] if "nvjet_sm90_tst" in event["name"])["args"]["device"] = 1
    assert sorted(torchflops.analyze(saved(document)).by("precision").query("precision == 'bf16'").peak_tflops) == [
        835.5,
        989.4,
    ]


def test_missing_duplicate_and_unreadable_ranks_are_named():
    job_of([0, 1], 5)
    shutil.copy("job/rank1.json", "job/rank1 copy.json")
    shutil.copy(DATA / "awkward" / "job_killed.json", "job/rank2.json")
    done = run("analyze", "job")
    for named in ("missing ranks 2-4", "duplicate of rank 1", "rank2.json: the trace is cut off"):
        assert named in done.stderr
    summary = torchflops.analyze("job").summary
    assert (
        "[partial]" in done.stdout and summary["steps"]["mfu_pct"] is None and summary["totals"]["wall_tflops"] is None
    )
    assert summary["totals"]["flops"] == 2 * total_flops(torchflops.analyze(GEMMS))
    assert "also an input" in refused("analyze", job_of([0], 1) + "/rank0*", "-o", "job/rank0.json")


def test_files_without_ranks_are_separate_runs_and_a_report_may_lie_among_them():
    os.mkdir("runs")
    for trace in (GEMMS, h200("linalg"), DATA / "format_v1.parquet"):
        shutil.copy(trace, "runs")
    for _ in range(2):
        done = run("analyze", "runs", "-o", "runs/report.json")
    report = torchflops.analyze("runs")
    assert "duplicate of the run" in done.stderr and report.summary["job"] is None
    assert sorted(report.by("rank").flops) == sorted(
        total_flops(torchflops.analyze(each)) for each in (GEMMS, h200("linalg"))
    )


def test_a_url_is_a_folder_too():
    fsspec.filesystem("memory").put(job_of(range(2), 2), "/bucket/job", recursive=True)
    assert_frame_equal(torchflops.analyze("memory://bucket/job").by("op"), torchflops.analyze("job").by("op"))
    os.mkdir("empty")
    assert "no trace" in refused("analyze", "empty")


def test_a_dask_cluster_gives_the_same_numbers_even_when_a_worker_dies():
    from distributed import Client

    dask = [
        sys.executable,
        "-m",
        "dask",
        "scheduler",
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--scheduler-file",
        "s.json",
    ]
    worker = [*dask[:3], "worker", "--scheduler-file", "s.json", "--host", "127.0.0.1", "--no-nanny", "--nthreads", "1"]
    local_only = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    processes = [
        subprocess.Popen([*command, *local_only], stderr=subprocess.DEVNULL) for command in (dask, worker, worker)
    ]
    try:
        local = torchflops.analyze(job_of(range(80), 80, h200("linalg")))
        with Client(scheduler_file="s.json", set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        assert run_json("analyze", "job", "--scheduler", address)["totals"] == local.summary["totals"]
        with subprocess.Popen(
            [
                sys.executable,
                "-m",
                "torchflops",
                "analyze",
                "job",
                "--scheduler",
                address,
                "--by",
                "rank",
                "-o",
                "ranks.csv",
            ]
        ) as analysis:
            with Client(address, set_as_default=False) as client:
                while not all(client.processing().values()) and analysis.poll() is None:
                    time.sleep(0.01)
            processes[1].kill()
        assert (
            analysis.returncode == 0
            and Path("ranks.csv").read_text() == run("analyze", "job", "--by", "rank", "--format", "csv").stdout
        )
    finally:
        for process in processes:
            process.kill()
            process.wait()
