import gc
import json
import os
import signal
import subprocess
import threading
import time
import weakref
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import (
    COMMAND,
    IMPORT_FLOPS,
    PRODUCT,
    ROOT,
    flops_by,
    product,
    record_script,
    refused,
    run,
    run_python,
    script,
    total_flops,
)
from torch import nn

import torchflops


@pytest.mark.parametrize("program", [["app/main.py"], ["-m", "app.main"]])
def test_the_program_runs_as_under_python(program):
    Path("app").mkdir()
    for folder in ("app", "."):
        script("OWN = True", f"{folder}/analysis.py")
    script(
        f"""
        import json, os, sys
        loaded = sorted({{"torch", "numpy"}} & set(sys.modules))
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch, analysis
        {PRODUCT}
        print(json.dumps([sys.argv[1:], __name__, sys.path[0], loaded, torch.get_num_threads(), analysis.OWN]))
        os.chdir("app")
        sys.exit(3)
        """,
        "app/main.py",
    )
    done = run("record", "-o", "a b [1].parquet", *program, "-o", "--help", status=3)
    folder = os.getcwd() if "-m" in program else os.path.abspath("app")
    assert json.loads(done.stdout) == [["-o", "--help"], "__main__", folder, [], 1, True]
    assert total_flops(torchflops.analyze("a b [1].parquet")) == 240


@pytest.mark.parametrize(
    "ending, status, note",
    [
        ("raise ValueError('broken')", 1, "ValueError"),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(9)", -signal.SIGINT, "KeyboardInterrupt"),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(9)", -signal.SIGTERM, "SIGTERM"),
        ("os._exit(4)", 4, "os._exit"),
        ("signal.signal(15, signal.SIG_DFL); os.kill(os.getpid(), 15)", -signal.SIGTERM, "SIGTERM"),
        ("os.execvp('true', ['true'])", 0, "replaced itself"),
    ],
)
def test_what_ran_is_saved_however_the_program_ends(ending, status, note):
    done, report = record_script(f"import os, signal, time, torch\n{PRODUCT}\n{ending}", status=status)
    assert total_flops(report) == 240 and note in report.notes[0] and not report.summary["complete"]
    assert status != 1 or ("ValueError: broken" in done.stderr and "script.py" in done.stderr.split("File")[1])


def test_a_second_sigterm_while_saving_loses_nothing():
    program = script(f"import time, torch\nfor _ in range(5000): {PRODUCT}\nprint(flush=True)\ntime.sleep(60)")
    with subprocess.Popen([*COMMAND, "record", "-o", "run.parquet", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        while process.poll() is None:
            process.terminate()
            time.sleep(0.05)
    assert total_flops(torchflops.analyze("run.parquet")) == 5000 * 240


def test_threads_that_outlive_the_script_are_recorded():
    _, report = record_script(f"import threading, time, torch\nthreading.Timer(0.3, lambda: {PRODUCT}).start()")
    assert total_flops(report) == 240


def test_bad_requests_are_refused_before_the_program_runs():
    program = script("open('ran', 'w')")
    Path("old.parquet").touch()
    assert "already exists" in refused("record", "-o", "old.parquet", program)
    assert "cannot write" in refused("record", "-o", "absent/run.parquet", program)
    assert "no module" in refused("record", "-m", "absent")
    assert "one way" in refused("record", "--skip", 1, "--delay", 1, program)
    assert not Path("ran").exists()


def test_the_budget_saves_a_partial_trace_and_the_program_runs_on():
    done, report = record_script(f"import torch\nfor _ in range(60000): {PRODUCT}\nprint('done')", "--max-ops", 20000)
    assert done.stdout == "done\n" and "budget" in done.stderr and not report.summary["complete"]
    assert 15000 < len(pd.read_parquet("run.parquet")) < 300000


def test_neither_time_nor_the_programs_own_memory_spends_the_budget(recorded):
    def load_then_compute():
        data = [bytearray(50_000) for _ in range(10_000)]
        time.sleep(0.2)
        return data, product()

    assert recorded(load_then_compute, max_ops=1000).summary["complete"]


def test_delay_and_seconds_choose_a_window():
    path = Path("run.parquet")
    with torchflops.record(path, delay=1.5, seconds=0.3):
        torch.ones(9, 9) @ torch.ones(9, 9)
        while not path.exists():
            product()
            time.sleep(0.01)
        torch.ones(7, 7) @ torch.ones(7, 7)
    assert set(flops_by(torchflops.analyze(path), "shape")) == {"4x6x5"}


def test_a_window_can_close_while_other_threads_compute():
    def work():
        while not Path("run.parquet").exists():
            product()

    with torchflops.record("run.parquet", seconds=0.05):
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert total_flops(torchflops.analyze("run.parquet")) % 240 == 0


def test_a_scripts_own_profiler_ends_the_recording_and_works():
    done, report = record_script(f"""
        import torch, torch._dynamo
        {PRODUCT}
        with torch.profiler.profile() as own:
            {PRODUCT}
        print(any(event.name == "aten::mm" for event in own.events()))
    """)
    assert done.stdout == "True\n" and total_flops(report) == 240 + IMPORT_FLOPS
    assert "its own torch.profiler" in done.stderr


def test_a_window_that_never_opens_is_reported():
    with (
        pytest.warns(torchflops.TorchflopsWarning, match="before the window opened"),
        torchflops.record("run.parquet", skip=5),
    ):
        product()


def test_one_profiler_at_a_time():
    with torchflops.record("outer.parquet"):
        product()
        with pytest.raises(torchflops.TorchflopsError, match="one"), torchflops.record("inner.parquet"):
            pass
    assert total_flops(torchflops.analyze("outer.parquet")) == 240


def test_labels_survive_as_typed_and_narrow_any_view(recorded):
    labels = ['say "hi"', "back\\slash", "层 ж 😀", "two\nlines", "load_data: x"]

    def work():
        with torch.profiler.record_function("outer"):
            for label in labels:
                with torch.profiler.record_function(label):
                    product()
        product()

    report = recorded(work)
    assert {label: flops for label, flops in flops_by(report, "label").items() if pd.notna(label)} == dict.fromkeys(
        labels, 240
    )
    assert (
        report.by("op", label="outer").flops.sum() == 1200 and report.by("launch", label=labels[:2]).flops.sum() == 480
    )
    assert "'outer'" in refused("analyze", "run.parquet", "--label", "absent")


def test_every_cycle_of_a_schedule_is_kept():
    with torchflops.record("run.parquet", schedule=torch.profiler.schedule(wait=1, warmup=1, active=2)) as recording:
        for size in range(1, 11):
            torch.ones(size, 1) @ torch.ones(1, 1)
            recording.step()
    assert flops_by(torchflops.analyze("run.parquet"), "step") == {2: 6, 3: 8, 6: 14, 7: 16}


def test_a_training_script_gets_steps_modules_and_mfu():
    run(
        "record",
        "--skip",
        8,
        "--steps",
        3,
        "-o",
        "run.parquet",
        ROOT / "examples/train.py",
        "--tiny",
        "--precision",
        "fp32",
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    report = torchflops.analyze("run.parquet", mfu_peak=0.5)
    steps, modules = report.by("step").dropna(subset="step"), report.by("module").set_index("module")
    products, attention = 3 * 2 * 64 * (2 * 12 * 128**2 + 128 * 256), 2 * 4 * 2 * 128 * (32 * 33 // 2)
    assert steps.step.tolist() == [8, 9, 10] and set(steps.flops) == {products + attention * 7 // 2}
    seconds = steps.unprofiled_step_us.fillna(steps.step_us) / 1e6
    assert steps.mfu_pct.tolist() == pytest.approx((100 * (products + 3 * attention) / seconds / 0.5e12).tolist())
    assert (steps.hfu_pct > steps.mfu_pct).all() and (steps.optimizer_us > 0).all()
    forward = 3 * 2 * 64 * 128 * 512
    assert modules.loc["blocks.1.mlp.0", ["forward_flops", "backward_flops"]].tolist() == [forward, 2 * forward]
    assert modules.flops.sum() == total_flops(report) and report.summary["devices"][0]["threads"] >= 1


def training(model, optimizer, steps):
    for _ in range(steps):
        model(torch.ones(1, 4)).sum().backward()
        optimizer.step()


def test_steps_go_on_with_a_new_optimizer_that_calls_its_parents_step(recorded):
    class Logging(torch.optim.SGD):
        def step(self):
            super().step()

    def work():
        model = nn.Linear(4, 4)
        training(model, torch.optim.SGD(model.parameters()), 2)
        training(model, Logging(model.parameters()), 9)

    assert flops_by(recorded(work, skip=5, steps=2), "step") == {5: 64, 6: 64}


@pytest.mark.parametrize("kind", ["another model's optimizer", "idle optimizer", "compiled function"])
def test_inference_has_steps_too(kind, recorded):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD((model if kind == "idle optimizer" else nn.Linear(1, 1)).parameters())
    call, options = model, {"skip": 2, "steps": 2}
    if kind == "compiled function":
        del optimizer
        gc.collect()
        call = torch.compile(lambda x: model(x).sum(), backend="eager")

    def work():
        for _ in range(6):
            call(torch.ones(1, 4))

    if kind == "idle optimizer":
        with pytest.warns(torchflops.TorchflopsWarning, match="--steps-from module"):
            recorded(work, **options)
        options["steps_from"] = "module"
    assert flops_by(recorded(work, **options), "step") == {2: 32, 3: 32}


def test_a_window_that_closes_before_the_first_manual_step_is_reported():
    model = nn.Linear(4, 4)
    with pytest.warns(match="manual"), torchflops.record("run.parquet", skip=1, steps=1) as recording:
        training(model, torch.optim.SGD(model.parameters()), 5)
        recording.step()


def test_recording_keeps_no_tensor_alive(recorded):
    def work():
        watched = weakref.ref(checkpoint := torch.zeros(9))
        nn.Linear(4, 4)(torch.ones(4))
        del checkpoint
        assert watched() is None

    recorded(work)


@pytest.mark.parametrize(
    "imports",
    [
        "import torch._dynamo",  # as timm, torchvision and transformers do
        "import torch._inductor.runtime.triton_heuristics",
        "threading.Thread(target=__import__, args=['torch._dynamo']).start(); time.sleep(0.2)",
    ],
)
def test_the_compiler_may_be_imported_before_the_first_call(imports):
    done, report = record_script(f"import threading, time, torch\n{imports}\n{PRODUCT}")
    assert total_flops(report) == 240 + IMPORT_FLOPS and "Traceback" not in done.stderr


def test_a_script_may_use_cprofile_or_record_itself():
    done, report = record_script(f"""
        import cProfile, torch, torchflops
        with cProfile.Profile() as own:
            {PRODUCT}
        with torchflops.record("own.parquet"):
            {PRODUCT}, {PRODUCT}
        print(bool(own.getstats()))
    """)
    assert done.stdout == "True\n" and total_flops(report) == 240 and "torchflops.record itself" in done.stderr
    assert total_flops(torchflops.analyze("own.parquet")) == 480


def test_a_script_whose_first_act_is_to_record_itself():
    record_script(f"import torch, torchflops\nwith torchflops.record('own.parquet'):\n    {PRODUCT}")
    assert total_flops(torchflops.analyze("own.parquet")) == 240


def test_steps_of_two_optimizers_and_paths_of_a_model_that_is_never_called(recorded):
    models = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 4)})
    optimizers = [torch.optim.SGD(model.parameters()) for model in models.values()]

    def work():
        for _ in range(6):
            for model, optimizer in zip(models.values(), optimizers, strict=True):
                model(torch.ones(1, 4)).sum().backward()
                optimizer.step()

    report = recorded(work, skip=2, steps=2)
    assert flops_by(report, "step") == {2: 128, 3: 128}
    assert flops_by(report, "module") == {"generator": 128, "critic": 128}


@pytest.mark.filterwarnings("ignore")
def test_scripted_traced_lazy_and_odd_modules_run_as_they_would(recorded):
    class Odd(nn.Linear):
        def named_modules(self, *_, **__):
            raise NotImplementedError

    def work():
        plain = nn.Sequential(nn.Linear(4, 4))
        for model in (torch.jit.script(plain), torch.fx.symbolic_trace(plain), nn.LazyLinear(4), Odd(4, 4)):
            model(torch.ones(1, 4))

    assert total_flops(recorded(work)) == 4 * 32


def test_recording_neither_changes_nor_repeats_a_compilation(recorded):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    def model():
        torch.compiler.reset()
        inner = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), backend=backend)
        outer = nn.Sequential(inner, nn.Linear(4, 2))
        return lambda: outer(torch.ones(1, 4))

    (compiled_before := model())()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert flops_by(recorded(compiled_before), "module") == {"0": 32, "1": 16}
    with torchflops.record("compiling.parquet"):
        (compiled_during := model())()
    compiled_during()
    assert len(graphs) == 2 and graphs[0] == graphs[1]
    assert total_flops(torchflops.analyze("compiling.parquet")) == 48  # tracing ran nothing


def test_a_compiled_optimizer_is_not_recompiled_and_steps_come_from_the_module(recorded):
    torch.compiler.reset()
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    update = torch.compile(lambda: optimizer.step(), backend="eager")

    def work():
        for _ in range(6):
            model(torch.ones(1, 4)).sum().backward()
            update()

    assert flops_by(recorded(work, skip=2, steps=2), "step") == {2: 64, 3: 64}
    with torch.compiler.set_stance("fail_on_recompile"):
        work()


def test_nothing_is_left_behind():
    run_python(
        script("""
        import gc, os, signal, subprocess, sys, threading, time, weakref, torch, torchflops
        from torch.optim import optimizer
        torchflops.record
        def state():
            owners = optimizer.Optimizer, torch.nn.Module, torch.cuda.CUDAGraph, torch.autograd.profiler.profile
            owners += os, threading.Thread, subprocess.Popen
            handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGURG)]
            hooks = dict(optimizer._global_optimizer_post_hooks)
            attributes = [dict(vars(each)) for each in owners]
            return attributes, handlers, hooks, dict(os.environ), sys.meta_path[:], threading.active_count()
        model = torch.nn.Linear(4, 4)
        before = state()
        with torchflops.record("run.parquet", steps=1) as recording:
            for _ in range(2):
                x = model(torch.ones(4, 4))
        watched = weakref.ref(model), weakref.ref(x)
        del model, x
        gc.collect()
        time.sleep(0.2)
        assert state() == before and not any(each() for each in watched)
        """)
    )


@pytest.mark.parametrize("exported_first", [False, True])
def test_an_existing_profile_needs_one_line(exported_first):
    with torch.profiler.profile(record_shapes=True) as profile:
        with pytest.raises(torchflops.TorchflopsError, match="not finished"):
            torchflops.analyze(profile)
        with torchflops.region("declared", flops=1000):
            pass
        nn.Conv2d(2, 3, 3, stride=2)(torch.ones(1, 2, 5, 5)).sum().backward()
    if exported_first:
        profile.export_chrome_trace("own.json")
    assert total_flops(torchflops.analyze(profile)) == total_flops(torchflops.analyze(profile)) == 1000 + 2 * 2 * 4 * 54
    if not exported_first:
        profile.export_chrome_trace("own.json")
    # An export that lists a GPU and has no kernels cannot tell where the region's work ran.
    declared = 0 if torch.cuda.is_available() else 1000
    assert total_flops(torchflops.analyze("own.json")) == declared + 864 and profile.key_averages()


@pytest.mark.filterwarnings("ignore")
def test_the_handler_keeps_every_cycle_of_every_profile():
    schedule, handler = torch.profiler.schedule(wait=1, warmup=1, active=1), torchflops.trace_handler("run.parquet")
    for _ in range(2):
        with torch.profiler.profile(record_shapes=True, schedule=schedule, on_trace_ready=handler) as profile:
            for _ in range(6):
                product()
                profile.step()
    assert flops_by(torchflops.analyze("run.parquet"), "step") == {2: 240, 5: 240, 6: 240, 9: 240}
    assert "last cycle" in torchflops.analyze(profile).notes[0]
