"""`torchflops meter`, on unchanged scripts."""

import os
import pty
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from support import COMMAND, TORCHRUN, refused, run, run_json, script

STEP = 4 * 8 * 32 * 32
TRAINS = """
    import os, signal, sys, time, torch
    from torch import nn

    torch.set_num_threads(1)  # OpenMP hangs in a fork
    model = nn.Linear(32, 32)
    nn.init.orthogonal_(model.weight)
    optimizer = torch.optim.SGD(model.parameters())

    def train(model=model):
        model(torch.ones(8, 32)).sum().backward()
        optimizer.step()
"""


def test_steps_and_evaluations_get_rows_and_a_summary():
    code = """
    for number in range(6):
        train()
        if number % 3 == 2:
            with torch.no_grad():
                for _ in range(2):
                    model.eval()(torch.ones(5, 32))
                    time.sleep(0.3)
            model.train()
    print("done", sys.argv[1:])
    sys.exit(3)
    """
    done = run("meter", "--mfu-peak", "1", script(TRAINS + code), "-o", "own", status=3)
    steps = pd.read_csv("steps.csv")
    assert done.stdout == "done ['-o', 'own']\n"
    assert list(steps.step) == [0, 1, 2, 3, 3, 4, 5, 6]
    assert list(steps.stage) == ["train"] * 3 + ["eval"] + ["train"] * 3 + ["eval"]
    assert list(steps.model_flops) == ([STEP] * 3 + [2 * 2 * 5 * 32 * 32]) * 2 and steps.step_us[3] > 3e5
    assert "train: 6 steps" in done.stderr and "MFU" in done.stderr and "\x1b" not in done.stderr


def test_a_kill_loses_no_step_and_a_second_run_appends():
    code = """
    for _ in range(5):
        train()
    os.kill(os.getpid(), signal.SIGKILL)
    """
    run("meter", script(TRAINS + code), status=-signal.SIGKILL)
    with open("steps.csv", "a") as file:
        file.write("5,train,12")
    run("meter", "script.py", status=-signal.SIGKILL)
    rows = run_json("analyze", "steps.csv", "--by", "step")
    assert [(row["step"], row["model_flops"]) for row in rows] == [(step, STEP) for step in range(5)] * 2


def test_without_an_optimizer_each_call_is_a_step():
    code = """
    for rows in (1, 2, 3):
        with torch.no_grad():
            model(torch.ones(rows, 32))
    time.sleep(1)
    """
    done = run("meter", "--quiet", script(TRAINS.replace("optimizer = ", "") + code))
    steps = pd.read_csv("steps.csv")
    assert list(steps.model_flops) == [2 * rows * 32 * 32 for rows in (1, 2, 3)]
    assert steps.step_us[2] < 5e5 and done.stderr == ""


def test_a_job_has_a_file_for_each_rank_and_analyze_names_the_slow_one():
    code = """
    torch.distributed.init_process_group("gloo")
    shared = nn.parallel.DistributedDataParallel(model)
    for _ in torch.utils.data.DataLoader(range(30), num_workers=1):
        time.sleep(0.05 * torch.distributed.get_rank())
        train(shared)
    torch.distributed.destroy_process_group()
    """
    done = run("meter", *TORCHRUN, script(TRAINS + code))
    assert sorted(map(str, Path().glob("*.csv"))) == ["steps.rank0.csv", "steps.rank1.csv"]
    assert done.stderr.count("train: 30 steps") == 1 and "no step was found" not in done.stderr
    assert {row["model_flops"] for row in run_json("analyze", "steps.csv", "--by", "step")} == {2 * STEP}
    assert "ank 1" in run("analyze", "steps.csv").stdout


def test_forked_processes_do_not_share_a_file():
    code = """
    import multiprocessing
    context = multiprocessing.get_context("fork")
    both = context.Barrier(2)

    def work():
        for _ in range(3):
            train()
            both.wait()

    for each in [context.Process(target=work) for _ in range(2)]:
        each.start()
    """
    run("meter", "-o", "run/", script(TRAINS + code))
    assert [list(pd.read_csv(each).model_flops) for each in Path("run").iterdir()] == [[STEP] * 3] * 2


def test_a_terminal_gets_a_live_line():
    command = [*COMMAND, "meter", script(TRAINS + "    train()\n    train()")]
    child, terminal = pty.fork()
    if not child:
        os.execv(command[0], command)
    shown = b""
    with suppress(OSError):
        while more := os.read(terminal, 4096):
            shown += more
    assert os.waitpid(child, 0)[1] == 0 and b"step 0: " in shown and b"FLOP/s" in shown


def test_an_operator_that_is_defined_later_is_seen():
    code = """
    @torch.library.custom_op("late::slow", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.2)
        return x.clone()

    for _ in range(2):
        model(slow(torch.ones(8, 32))).sum().backward()
        optimizer.step()
    """
    assert "late::slow" in run("meter", script(TRAINS + code)).stderr
    assert pd.isna(pd.read_csv("steps.csv").model_flops[1])


def test_a_program_without_steps_is_told_so():
    assert "no step was found" in run("meter", script("import torch")).stderr and not Path("steps.csv").exists()


def test_a_full_disk_does_not_stop_training():
    code = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    for _ in range(20):
        train()
    """
    done = subprocess.run([*COMMAND, "meter", script(TRAINS + code)], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("Steps are missing") == 1 and "20 steps" in done.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "run.parquet"], "name it .csv"),
        (["-o", "results.csv"], "not a meter's"),
        (["--mfu-peak", "fast"], "--mfu-peak"),
        (["--hardware", "H999"], "H999"),
        (["--steps-from", "epoch"], "epoch"),
    ],
)
def test_bad_options_are_refused_before_the_program_starts(options, cause):
    Path("results.csv").write_text("loss\n1\n")
    assert cause in refused("meter", *options, script("print('ran')"))
    assert Path("results.csv").read_text() == "loss\n1\n"
