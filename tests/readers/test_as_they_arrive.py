"""Folders, archives and streams as users have them, and outputs as shells give them."""

import bz2
import gzip
import lzma
import os
import shutil
import signal
import subprocess
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import psutil
import pyarrow as pa
import pytest
from support import COMMAND, DATA, GEMMS, loaded, refused, run, run_json, run_python, saved, total_flops

import torchflops

TEXT, FLOPS = gzip.decompress(GEMMS.read_bytes()), total_flops(torchflops.analyze(GEMMS))
DAY_NS = 86_400 * 10**9


def rank(number, name, later_ns=0, first_step=1, **keys):
    document = loaded(GEMMS) | {"distributedInfo": {"rank": number, "world_size": 2}} | keys
    document["baseTimeNanoseconds"] += later_ns
    for event in document["traceEvents"]:
        if event["name"].startswith("ProfilerStep#"):
            event["name"] = f"ProfilerStep#{int(event['name'][13:]) - 1 + first_step}"
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return saved(document, name)


@pytest.mark.parametrize(
    "other", [{"later_ns": -DAY_NS}, {"later_ns": -60 * 10**9, "host_name": "a"}, {"first_step": 9}]
)
def test_a_leftover_rank_does_not_complete_a_job(other):
    rank(0, "job/0.json", later_ns=1, host_name="a"), rank(1, "job/1.json", **other)
    report = torchflops.analyze("job")
    assert "missing rank 1" in report.notes[0] and "another run: job/1.json" in report.notes[1]
    assert report.summary["steps"]["mfu_pct"] is None


def test_of_two_runs_in_nested_folders_the_later_is_taken():
    for number in (0, 1):
        rank(number, f"logs/a/profile/{number}.pt.trace.json")
        rank(number, f"logs/b/profile/{number}.pt.trace.json", later_ns=30 * 10**9)
    Path("logs/b/events.out.tfevents").touch()
    report = torchflops.analyze("logs")
    assert total_flops(report) == 2 * FLOPS and report.summary["complete"]
    assert [note.split(": ")[1][:6] for note in report.notes] == ["logs/a", "logs/a", "logs/b"]
    assert torchflops.analyze("logs/**/*.json").notes == report.notes[:2]


def test_a_configuration_at_the_top_does_not_hide_the_traces_below():
    rank(0, "out/profile/0.json"), rank(1, "out/profile/1.json"), saved({"layers": 2}, "out/config.json")
    assert total_flops(torchflops.analyze("out")) == 2 * FLOPS


def test_what_a_folder_holds_beside_its_traces_is_named():
    rank(0, "job/0.JSON"), rank(1, "job/1.json.bak"), rank(1, "job/old/1.json")
    assert "Not read: job/1.json.bak, job/old/1.json" in torchflops.analyze("job").notes[1]


@pytest.mark.parametrize(
    "suffix, pack",
    [("xz", lzma.compress), ("bz2", bz2.compress), ("zst", lambda data: pa.compress(data, "zstd", True))],
)
def test_a_packed_trace_is_read_and_a_cut_one_refused(suffix, pack):
    os.mkdir("runs")
    Path(f"runs/run.json.{suffix}").write_bytes(pack(TEXT))
    Path("packed").write_bytes(pack((DATA / "format_v1.parquet").read_bytes()))
    assert [total_flops(torchflops.analyze(each)) for each in ("runs", "packed")] == [FLOPS] * 2
    Path("cut").write_bytes(pack(TEXT)[:-200])
    assert "cut off" in refused("analyze", "cut")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_a_folder(kind):
    rank(0, "job/deep/0.json"), rank(1, "job/deep/1.json")
    report = torchflops.analyze(archive := shutil.make_archive("packed", kind, ".", "job"))
    assert report.by("launch").groupby("rank").flops.sum().tolist() == [FLOPS] * 2 and not report.notes
    assert total_flops(torchflops.analyze(f"{kind[-3:]}://job/deep/0.json::{archive}")) == FLOPS
    assert "no such file" in refused("analyze", f"{kind[-3:]}://absent.json::{archive}")
    Path(archive).write_bytes(b"nothing")
    assert Path(archive).name in refused("analyze", archive)


def test_standard_input_and_an_unknown_scheme():
    assert run_json("analyze", "-", input=TEXT.decode())["totals"]["flops"] == FLOPS
    with GEMMS.open("rb") as file:
        assert run_json("analyze", "-", stdin=file)["totals"]["flops"] == FLOPS
    for command in ("analyze", "convert"):
        assert "nowhere" in refused(command, "nowhere://bucket/run.json")


def test_null_names_are_refused_with_their_column():
    frame = pd.read_parquet(DATA / "format_v1.parquet")
    frame.loc[3, "name"] = None
    frame.to_parquet("edited.parquet")
    assert "name has nulls" in refused("analyze", "edited.parquet")


def test_outputs_keep_a_log_a_mode_and_a_name_that_is_true():
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        for command, status in ("analyze", 0), ("convert", 2):
            assert subprocess.run([*COMMAND, command, GEMMS, "-o", "/dev/stdout"], stdout=log).returncode == status
    assert Path("log").read_text().startswith("earlier\nNVIDIA H200")
    Path("report.json").touch(0o600)
    run("analyze", GEMMS, "-o", "report.json")
    assert Path("report.json").stat().st_mode & 0o777 == 0o600
    assert "name it .parquet" in refused("convert", GEMMS, "-o", "out.csv")


def test_a_closed_pipe_keeps_a_gates_verdict_and_a_full_disk_is_named():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*COMMAND, "compare", GEMMS, GEMMS, "--max-slowdown", "5"], stdout=writing, stderr=subprocess.PIPE
    )
    assert (done.returncode, done.stderr) == (0, b"")
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "analyze", GEMMS], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "torchflops: error: cannot write to stdout: No space left on device\n")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs workers")
@pytest.mark.parametrize("victim", ["a worker", "the command"])
def test_workers_and_the_command_end_together(victim):
    pipes = [f"{number}.json" for number in range(3)]
    for each in pipes:
        os.mkfifo(each)  # so the workers wait
    process = psutil.Popen([*COMMAND, "analyze", *pipes], stderr=subprocess.PIPE, text=True)
    while len(workers := process.children()) < 2:
        time.sleep(0.05)
    (workers[0] if victim == "a worker" else process).terminate()
    said = process.communicate(timeout=60)[1]  # the workers hold this pipe too
    assert "Traceback" not in said and ("worker process was killed" in said) == (victim == "a worker")


def test_analysis_needs_neither_fork_nor_unixs_modules():
    code = """
import multiprocessing, os, signal, sys, numpy, pyarrow.parquet, click, zoneinfo
multiprocessing.set_start_method("spawn")
sys.platform = "darwin"
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "termios"]))
del os.fork, os.sched_getaffinity, signal.SIGHUP, signal.SIGUSR1
from torchflops.cli.main import app
for command in "analyze job -o job.html", "convert job/0.json -o run.parquet", "analyze run.parquet":
    app(command.split(), standalone_mode=False)
"""
    rank(0, "job/0.json"), rank(1, "job/1.json")
    assert "tensor core" in run_python("-c", code).stdout


@pytest.fixture
def site(tmp_path):
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_web_server_gives_a_file_a_folder_or_a_clear_error(site):
    rank(0, "job/0.json"), rank(1, "job/1.json")
    run("convert", GEMMS, "-o", "run.parquet")
    shutil.copy(GEMMS, "run.json.gz")
    for name, flops in {"run.parquet": FLOPS, "run.json.gz?signature=1": FLOPS, "job/": 2 * FLOPS}.items():
        assert run_json("analyze", f"{site}/{name}")["totals"]["flops"] == flops
    shutil.make_archive("job", "gztar", ".", "job"), shutil.make_archive("job", "zip", ".", "job")
    assert run_json("analyze", f"{site}/job.tar.gz?signature=1")["totals"]["flops"] == 2 * FLOPS
    assert "download it first" in refused("analyze", f"{site}/job.zip")
    assert "no such file" in refused("analyze", f"{site}/absent.json")


def test_a_scheduler_without_workers_is_named_and_ctrl_c_ends_the_wait():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        command = [*COMMAND, "analyze", GEMMS, "--scheduler", cluster.scheduler_address]
        interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as process:
            said = process.stderr.readline()
            process.send_signal(signal.SIGINT)
    assert "has no workers" in said and process.returncode == 130


def test_a_linked_folder_is_read_once_and_a_link_upwards_is_not():
    rank(0, "logs/job/a/0.json"), rank(1, "elsewhere/1.json"), rank(1, "logs/later.json", later_ns=DAY_NS)
    for name, target in {"b": "../../elsewhere", "latest": "a", "up": "..", "a/here": "."}.items():
        Path("logs/job", name).symlink_to(target)
    report = torchflops.analyze("logs/job")
    assert total_flops(report) == 2 * FLOPS and not report.notes


@pytest.mark.parametrize("name", ["job.tgz", "job.txz", "job.tbz2", "job.tar.zst", "gzipped.tar"])
def test_a_tar_is_unpacked_by_its_content(name):
    rank(0, "job/0.json"), rank(1, "job/1.json")
    pack = {"xz": lzma.compress, "z2": bz2.compress, "st": lambda data: pa.compress(data, "zstd", asbytes=True)}
    plain = Path(shutil.make_archive("plain", "tar", ".", "job")).read_bytes()
    Path(name).write_bytes(pack.get(name[-2:], gzip.compress)(plain))
    assert total_flops(torchflops.analyze(name)) == 2 * FLOPS


@pytest.mark.parametrize("source", ["-", "file://{}", "simplecache::file://{}"])
def test_a_report_never_replaces_its_input_however_that_is_named(source):
    (path := Path("trace.json").resolve()).write_bytes(TEXT)
    with path.open() as stdin:
        assert "also an input" in refused("analyze", source.format(path), "-o", path, stdin=stdin)
    assert path.read_bytes() == TEXT


@pytest.mark.parametrize(
    "line", [f"analyze {GEMMS} >&-", "analyze - <&-", "--help >/dev/full", f"convert {GEMMS} -o -"]
)
def test_a_stream_that_cannot_be_used_is_an_error(line):
    done = subprocess.run(f"{' '.join(COMMAND)} {line}", shell=True, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("torchflops: error: ") and not os.listdir()
