import csv
import itertools
import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from pytest import approx
from support import COMMAND, refused, run, run_json, run_python, script

STAND_IN = Path(__file__).parent / "stand_in"
BRIEFLY = "watch", "--seconds", 0.5
A100 = {"name": "NVIDIA A100-SXM4-80GB", "gpm": False, "clock": 1410}
OLD_DRIVER = {
    "nvmlDeviceGetCurrentClocksEventReasons": ["FUNCTION_NOT_FOUND"],
    "nvmlDeviceGetFieldValues": ["NOT_SUPPORTED"],
}
WORK = """
    import json, os, sys, time
    time.sleep(float(sys.argv[1]))
    now = time.time()
    with open("work.tmp", "w") as file:
        json.dump({"from": now + 0.05, "to": now + 1.05, "pids": [os.getpid(), *map(int, sys.argv[2:])]}, file)
    os.replace("work.tmp", "work.json")
    time.sleep(1.05)
"""
COUNTS_SIGNALS = """
    import signal, sys, time
    got = []
    signal.signal(int(sys.argv[1]), lambda *_: got.append(1))
    print("ready", flush=True)
    time.sleep(1)
    sys.exit(10 + len(got))
"""


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    def install(*each, always=True):
        monkeypatch.setenv("GPUS", json.dumps([{"always": always} | gpu for gpu in each]))

    monkeypatch.setenv("PYTHONPATH", str(STAND_IN))
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    install({})
    return install


def alone(*options, seconds=0.5):
    summary = run_json("watch", "--seconds", seconds, *options)
    return summary["gpus"][0], " ".join(summary["notes"])


def around(delay=0, *pids):
    summary = json.loads(run("watch", "--format", "json", sys.executable, script(WORK), delay, *pids).stderr)
    return summary["gpus"][0], " ".join(summary["notes"])


def started(*arguments, **options):
    return subprocess.Popen(
        [*COMMAND, "watch", *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_start_up_does_not_dilute_the_active_rate(gpus):
    gpus({"clock": 1485, "activity": {"12": 80, "10": 25}}, always=False)
    gpu, notes = around(delay=1)
    rate = 0.8 * 66.9 * 1485 / 1980
    assert gpu["while_active"]["fp32_tflops"] == approx(rate) and gpu["while_active"]["gbs"] == approx(1200)
    assert gpu["active_seconds"] == approx(1, rel=0.05) and gpu["fp32_flops"] == approx(rate * 1e12, rel=0.05)
    assert gpu["whole_run"]["fp32_tflops"] < rate / 2
    assert (gpu["peak_memory_bytes"], gpu["shared"], gpu["throttle"], notes) == (8e9, False, "none", "")


@pytest.mark.parametrize("activity", [{"6": 90}, {"6": None, "8": 90}, {"6": 0, "8": 90}])
def test_fp64_on_tensor_cores_counts_once_as_fp64(gpus, activity):
    gpus({"activity": {"5": 90, "11": 2} | activity})
    figures = alone()[0]["while_active"]
    assert figures["fp64_tflops"] == approx(0.9 * 66.9 + 0.02 * 33.5) and figures["tensor_peak_pct"] == approx(0)


def test_other_tensor_work_gets_a_share_of_the_peak_and_its_error(gpus):
    gpus({"activity": {"5": 90}, "clock": 1525, "reasons": 4})
    text = " ".join(run(*BRIEFLY).stdout.split())
    assert "90.0% 75.0%" in text and "742 in bf16" in text and "too high" in text and "power limit" in text


def test_a_fleet_fits_a_screen_and_adds_up(gpus):
    gpus(*[{}] * 8)
    run(*BRIEFLY, "-o", "s.json", "-o", "s.txt")
    summary, lines = json.loads(Path("s.json").read_text()), Path("s.txt").read_text().splitlines()
    assert summary["total"]["fp32_tflops"] == approx(8 * 0.75 * 66.9)
    assert summary["total"]["energy_j"] == approx(8 * 450 * summary["seconds"], rel=0.2)
    assert len(lines) < 30 and max(map(len, lines)) <= 110 and "8 x NVIDIA H200" in lines[0]


def test_before_hopper_it_shows_what_there_is_and_says_once_what_is_lacking(gpus):
    gpus(A100, A100)
    gpu, notes = alone()
    known = {name: value for name, value in gpu["whole_run"].items() if value is not None}
    assert known == approx({"active_pct": 100, "memory_active_pct": 30, "sm_clock_mhz": 1410, "power_w": 500})
    assert notes.count("Hopper") == 1 and "GPUs 0, 1" in notes and "TFLOP/s" not in run(*BRIEFLY).stdout


def test_an_old_driver_answers_to_older_calls(gpus):
    absent = {
        "nvmlGpmQueryDeviceSupport": ["FUNCTION_NOT_FOUND"],
        "nvmlDeviceGetTotalEnergyConsumption": ["NOT_SUPPORTED"],
    }
    gpus({"reasons": 4, "fails": OLD_DRIVER | absent})
    gpu, notes = alone()
    assert gpu["throttle"] == "power limit" and gpu["whole_run"]["power_w"] == approx(400)
    assert gpu["energy_j"] == approx(400 * gpu["active_seconds"]) and "energy counter (Not Supported)" in notes


@pytest.mark.parametrize(
    ("gpu", "unknown", "reason"),
    [
        ({"name": "NVIDIA Z1"}, "fp32_tflops", "--hardware"),
        ({"name": "NVIDIA H800"}, "fp64_tflops", "cut down"),
        ({"activity": {"6": None}}, "fp64_tflops", "fp64 tensor activity (Not Supported)"),
        ({"activity": {"12": 4e9}}, "fp32_tflops", "fp32 activity"),
        ({"activity": {"12": float("nan")}}, "fp32_pct", "fp32 activity"),
        ({"fails": {"nvmlDeviceGetClockInfo": ["UNKNOWN"]}}, "fp32_tflops", "clock"),
    ],
)
def test_unknown_stays_unknown_with_its_reason(gpus, gpu, unknown, reason):
    gpus(gpu)
    found, notes = alone()
    assert found["whole_run"][unknown] is None and found["whole_run"]["tensor_pct"] == 0 and reason in notes


def test_chosen_peaks_give_an_unlisted_gpu_its_rates(gpus):
    gpus({"name": "NVIDIA Z1"})
    assert alone("--hardware", "H200 SXM")[0]["whole_run"]["fp32_tflops"] == approx(0.75 * 66.9)


def test_mig_slices_get_their_activity_and_no_rates(gpus, monkeypatch):
    gpus({"slices": 2})
    summary = run_json(*BRIEFLY)
    assert [gpu["gpu"] for gpu in summary["gpus"]] == ["0:0", "0:1"] and summary["total"]["energy_j"] is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1def")
    gpu, notes = alone()
    assert gpu["gpu"] == "0:1" and "MIG slice" in notes and "failed" not in notes
    assert [gpu["whole_run"][name] for name in ("fp32_pct", "fp32_tflops", "power_w")] == approx([75, None, 500])


def test_a_call_that_fails_for_a_while_is_told_once_and_sampling_goes_on(gpus):
    gpus({"fails": {"nvmlGpmSampleGet": ["UNKNOWN", 0.5, 1]}})
    gpu, notes = alone("-o", "s.csv", "--interval", 0.2, seconds=2)
    rows = rows_of("s.csv")
    assert all(row["power_w"] for row in rows) and not all(row["fp32_pct"] for row in rows) and rows[-1]["fp32_pct"]
    assert notes.count("pipe activity (Unknown Error)") == 1 and "hole" in notes
    assert gpu["while_active"]["fp32_pct"] == approx(75) and gpu["fp32_flops"] is None


def test_a_lost_gpu_costs_neither_the_others_nor_the_command(gpus):
    gpus({}, {"fails": {"*": ["GPU_IS_LOST", 0.7]}})
    summary = json.loads(run("watch", "--format", "json", "--", "sh", "-c", "sleep 1.5; exit 3", status=3).stderr)
    assert [gpu["fp32_flops"] is None for gpu in summary["gpus"]] == [False, True]
    assert summary["total"]["fp32_tflops"] is None and sum("GPU is lost" in note for note in summary["notes"]) == 1


@pytest.mark.parametrize(
    ("gpu", "pids", "shared", "words"),
    [
        ({"others": [os.getpid()]}, [], True, f"1 other process: {os.getpid()} ("),
        ({}, [1], True, "1 other process: 1"),
        ({"held": 10**10}, [], True, "held 10.0 GB before"),
        ({"pid_shift": 10**7}, [], None, "not known"),
        ({"pid_shift": 10**7}, [1], None, "up to 2 processes"),
        ({"pid_shift": 10**7, "others": [10**7]}, [], True, "1 other process"),
    ],
    ids=itertools.count(),  # the values hold process ids, which differ between workers
)
def test_sharing_is_told_and_a_container_does_not_fake_it(gpus, gpu, pids, shared, words):
    gpus(gpu, always=False)
    found, notes = around(0, *pids)
    assert found["shared"] is shared and words in notes


def test_alone_two_processes_are_sharing(gpus):
    gpus({"others": [1, 2]})
    assert "up to 2 processes" in alone()[1]


@pytest.mark.parametrize(
    ("second", "visible", "options", "labels"),
    [
        ({}, "2,0,-1,1", [], "02"),
        ({}, "GPU-1a", [], "1"),
        ({}, "0", ["--gpu", "1,2"], "12"),
        (A100, "0", [], "012"),
    ],
)
def test_narrowing(gpus, monkeypatch, second, visible, options, labels):
    gpus({}, second, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu["gpu"] for gpu in run_json(*BRIEFLY, *options)["gpus"]] == list(labels)


def test_bad_input_is_refused_before_the_command_runs(gpus, monkeypatch):
    def message(*options):
        return refused("watch", *options, "--", "touch", "ran")

    Path("other.csv").write_text("a,b\n")
    assert "names no GPU" in message("--gpu", "4") and "at least 0.2" in message("--interval", "0.01")
    assert "--seconds" in message("--seconds", "1") and "cannot append" in message("-o", "other.csv")
    assert "cannot write" in message("-o", "no/s.csv") and "cannot run" in refused("watch", "./absent")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "leaves no GPU" in message()
    gpus()
    assert "no NVIDIA GPU" in message()
    gpus({"fails": {"nvmlInit": ["LIBRARY_NOT_FOUND"]}})
    assert "cannot start NVML" in message() and not Path("ran").exists()


def test_the_command_keeps_its_streams_descriptors_and_status():
    with open("extra", "w") as extra:
        shell = f"cat; echo err >&2; echo more >/dev/fd/{extra.fileno()}; exit 7"
        done = run("watch", "sh", "-c", shell, status=7, input="in", pass_fds=[extra.fileno()])
    assert done.stdout == "in" and done.stderr.startswith("err\nNVIDIA H200") and Path("extra").read_text() == "more\n"


def test_a_summary_that_cannot_be_written_leaves_the_status_alone():
    Path("gone").mkdir()
    assert "cannot write" in run("watch", "-o", "gone/s.json", "rmdir", "gone").stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_gets_each_signal_once(send, number):
    process = started(sys.executable, script(COUNTS_SIGNALS), number.value, start_new_session=True)
    assert process.stdout.readline() == "ready\n"
    send(process.pid, number)
    assert "whole run" in process.communicate(timeout=20)[1] and process.returncode == 11


@pytest.mark.parametrize("name", ["TERM", "KILL", "PIPE"])
def test_it_dies_of_the_signal_that_the_command_died_of(name):
    assert "whole run" in run("watch", "sh", "-c", f"kill -{name} $$", status=-signal.Signals[f"SIG{name}"]).stderr


def test_an_ignored_signal_stays_ignored():
    assert run("watch", "sh", "-c", "kill -HUP $$; echo on", before=["nohup"]).stdout == "on\n"


def test_samples_are_appended_as_they_come_until_ctrl_c():
    run(*BRIEFLY, "-o", "s.csv")
    earlier, process = len(rows_of("s.csv")), started("-o", "s.csv", "--interval", 0.4, "--format", "csv")
    while len(rows_of("s.csv")) < earlier + 2 and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    summary = list(csv.DictReader(process.communicate(timeout=20)[0].splitlines()))
    assert process.returncode == 0 and [row["over"] for row in summary] == ["while_active", "whole_run"]
    assert all(float(row["fp32_pct"]) == approx(75) for row in rows_of("s.csv"))


@pytest.mark.parametrize(("arguments", "is_live"), [(["--seconds", "1"], True), (["sleep", "1"], False)])
def test_a_terminal_gets_a_live_table_only_without_a_command(arguments, is_live):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    process = subprocess.Popen(
        [*COMMAND, "watch", "--interval", "0.2", *arguments], stdout=theirs, stderr=theirs, env=environment
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    assert process.wait() == 0 and (b"\x1b[" in shown) == is_live and (shown.count(b"TFLOP/s") > 4) == is_live


def test_devices_lists_the_gpus(gpus):
    assert "NVIDIA H200" in run("devices").stdout


def test_a_recording_samples_on_whatever_fails(gpus):
    gpus(
        {"reasons": 4, "fails": OLD_DRIVER},
        {"slices": 1},
        {"fails": {"nvmlDeviceGetClockInfo": ["UNKNOWN", 0.1, 0.5]}},
    )
    program = """
        import json, time, types, torch
        from torchflops.capture.observers import clocks, observer

        uuids, samples, notes = ["0abc", "0def", "2abc", "absent"], [], []
        torch.version.cuda, torch.cuda.is_available, clocks.used_gpus = "13", lambda: True, lambda: range(4)
        torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(uuid=uuids[index])
        sampler = observer.Observer(clocks.LOSS, notes).attach(clocks.watch_clocks, samples)
        time.sleep(1.5)
        sampler.detach()
        print(json.dumps([list({each["device"]: each["reading"] for each in samples}.values()), sorted(notes)]))
    """
    readings, notes = json.loads(run_python(script(program)).stdout)
    whole = {"sm_clock_mhz": 1980, "power_w": 500, "throttle": []}
    assert readings == [{"sm_clock_mhz": 1980, "throttle": ["power limit"]}, whole, whole]
    assert notes == [
        "GPU 0: NVML failed to give its power (Not Supported).",
        "GPU 2: NVML failed to give its clock (Unknown Error).",
        "GPU 3: NVML cannot find it, so its clock and power were not sampled.",
    ]
