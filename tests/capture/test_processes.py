"""Each process that computes gets a file, and together they are one job."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from support import MPIRUN, PRODUCT, ROOT, TORCHRUN, flops_by, product, refused, run, script, total_flops

import torchflops

BIN = Path(sys.executable).parent
UNEVEN = """
    import os, sys, torch
    rank = int(os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)
    torch.ones(4, 5) @ torch.ones(5, 6 * (rank + 1))
    os.write(1, f"{sys.argv[1:]}\\n".encode())
"""
SPAWNING = """
    import torch, torch.distributed as dist, torch.multiprocessing as mp
    def work(rank):
        if {distributed}:
            dist.init_process_group("gloo", init_method="file://{folder}/meeting", rank=rank, world_size=2)
        torch.ones(4, 5) @ torch.ones(5, 6 * (rank + 1))
        if {distributed}:
            dist.barrier(), dist.destroy_process_group()
        else:
            __import__("time").sleep(1)
    if __name__ == "__main__":
        {parent}
        mp.start_processes(work, nprocs=2, start_method="{method}")
"""


def spawning(method="spawn", distributed=True, parent="torch.nn.Linear(4, 4)"):
    return script(SPAWNING.format(method=method, distributed=distributed, parent=parent, folder=os.getcwd()))


def is_the_uneven_job(source):
    report = torchflops.analyze(source)
    return flops_by(report, "rank") == {0: 240, 1: 480} and report.summary["complete"] and not report.notes


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_spawned_ranks_are_one_job(method):
    done = run("record", "-o", "run/", spawning(method))
    assert sorted(os.listdir("run")) == ["rank0.parquet", "rank1.parquet"] and is_the_uneven_job("run")
    assert "recorded 2 processes" in done.stderr and "warning" not in done.stderr


def test_workers_without_a_process_group_are_one_job_too():
    run("record", "-o", "run.parquet", spawning(distributed=False))
    report = torchflops.analyze("run.*parquet")
    assert sorted(flops_by(report, "rank").values()) == [240, 480] and report.summary["job"]["world_size"] == 2
    assert "already exists" in refused("record", "-o", "run.parquet", "script.py")


def test_a_parent_that_computes_keeps_its_own_trace():
    done = run("record", "-o", "run.parquet", spawning(parent=PRODUCT))
    assert total_flops(torchflops.analyze("run.parquet")) == 240 and "run.rank1.parquet" in done.stderr
    report = torchflops.analyze("run.*parquet")
    assert total_flops(report) == 720 and "not one of the job's ranks: run.parquet" in report.notes[0]


@pytest.mark.parametrize(
    "launcher",
    [
        [BIN / "torchrun", *TORCHRUN[3:]],
        TORCHRUN,
        pytest.param(
            [*MPIRUN, sys.executable], marks=pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
        ),
    ],
    ids=["torchrun", "python -m", "mpirun"],
)
def test_a_launcher_is_the_command(launcher):
    run("record", "-o", "run/", *launcher, script(UNEVEN))
    assert is_the_uneven_job("run")


def test_a_launcher_of_one_process_gives_the_file_that_was_asked_for():
    pytest.importorskip("accelerate")
    run("record", "-o", "run.parquet", BIN / "accelerate", "launch", "--cpu", "--num_processes", 1, script(UNEVEN))
    assert total_flops(report := torchflops.analyze("run.parquet")) == 240 and not report.notes


def test_a_shell_scripts_runs_are_kept_apart_and_its_helpers_stay_out():
    python = sys.executable
    script(
        f"#!/bin/sh\n{python} -c 'import torch'\n{python} {script(UNEVEN)}\nRANK=1 {python} script.py\nexit 5", "job"
    )
    Path("job").chmod(0o755)
    run("record", "-o", "run/", "./job", status=5)
    report = torchflops.analyze("run")
    assert len(os.listdir("run")) == 2 and total_flops(report) == 720 and "separate runs" in report.notes[0]


def test_a_command_that_starts_no_python_is_told_so():
    assert "nothing was recorded" in run("record", "-o", "run.parquet", "sh", "-c", "true").stderr and not os.listdir()


def test_what_cannot_be_recorded_is_refused_before_a_file_is_made():
    script("{}", "book.ipynb"), script("echo $1", "job.sh")
    for command, cause in [
        (["absent"], "no command on PATH"),
        (["book.ipynb"], "notebook"),
        (["job.sh"], "bash SCRIPT"),
        (["ls"], "not Python"),
        ([sys.executable, "-uI", "x.py"], "-uI"),
    ]:
        assert cause in refused("record", "-o", "run/", *command)
    assert not Path("run").exists()


def test_an_injected_local_rank_reaches_the_script():
    launch = [sys.executable, "-m", "torch.distributed.launch", *TORCHRUN[3:], "-m", "torchflops"]
    done = subprocess.run([*launch, "record", "-o", "run/", script(UNEVEN), "own"], capture_output=True, text=True)
    assert sorted(done.stdout.splitlines()) == [f"['--local-rank={rank}', 'own']" for rank in (0, 1)], done.stderr
    assert is_the_uneven_job("run")


@pytest.mark.parametrize("name, written", [("gpt2", "gpt2.rank2"), ("rank2", "rank2"), ("rank20", "rank20.rank2")])
def test_only_a_name_that_says_rank_holds_one(name, written):
    run("record", "-o", f"{name}.parquet", script(UNEVEN), env=os.environ | {"RANK": "2", "WORLD_SIZE": "4"})
    assert [path.stem for path in Path().glob("*.parquet")] == [written]


@pytest.mark.parametrize(
    "work, flops",
    [
        ("torch.nn.functional.conv2d(torch.ones(1, 2, 3, 3), torch.ones(4, 2, 3, 3))", 144),
        (f"[each.start() for each in [threading.Thread(target=lambda: {PRODUCT}) for _ in range(4)]]", 960),
        ("(torch.ones(4, 5, requires_grad=True) @ torch.ones(5, 6)).sum().backward()", 480),
        ("torch.nn.Linear(5, 6)(torch.ones(4, 5))", 240),
    ],
)
def test_a_childs_very_first_work_is_counted(work, flops):
    child = script(f"import threading, torch\n{work}", "child.py")
    run("record", "-o", "run.parquet", script(f"import subprocess, sys\nsubprocess.run([sys.executable, '{child}'])"))
    assert total_flops(torchflops.analyze("run.parquet")) == flops


def test_data_loader_workers_stay_out():
    script(f"import torch\ndef collate(rows):\n    return ({PRODUCT})[:, :5]", "data.py")
    program = script("""
        import data, torch
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                options = {"num_workers": 1, "collate_fn": data.collate, "multiprocessing_context": method}
                for batch in torch.utils.data.DataLoader([0], **options):
                    batch @ torch.ones(5, 6)
    """)
    run("record", "-o", "run/", program)
    assert os.listdir("run") == ["rank0.parquet"] and total_flops(torchflops.analyze("run")) == 480


@pytest.mark.skipif(torch.cuda.is_available(), reason="this process has started CUDA")
def test_a_blocks_children_are_recorded_beside_it():
    with pytest.warns(torchflops.TorchflopsWarning, match="run.process1.parquet"), torchflops.record("run.parquet"):
        product()
        child = multiprocessing.get_context("fork").Process(target=lambda: (product(), product()))
        child.start(), child.join()
    assert [total_flops(torchflops.analyze(name)) for name in ("run.parquet", "run.process1.parquet")] == [240, 480]


def test_a_second_job_of_one_command_is_named_as_such():
    program = Path(spawning("fork"))
    program.write_text(program.read_text() + '    mp.start_processes(work, nprocs=2, start_method="fork")\n')
    run("record", "-o", "run/", program)
    report = torchflops.analyze("run")
    assert total_flops(report) == 720 and "later job of the same command: run/rank0.2.parquet" in report.notes[0]


def test_a_childs_captured_output_is_its_own():
    child = script(f"import torch\n{PRODUCT}", "child.py")
    parent = f"import subprocess, sys\nprint(subprocess.run([sys.executable, '{child}'], capture_output=True).stderr)"
    assert run("record", "-o", "run.parquet", script(parent)).stdout == "b''\n"


def test_the_writer_finds_libraries_that_only_pythonpath_provides():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([sysconfig.get_path("purelib"), str(ROOT)])}
    command = ["bare/bin/python", "-m", "torchflops", "record", "-o", "run.parquet", script(UNEVEN)]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert total_flops(torchflops.analyze("run.parquet")) == 240
