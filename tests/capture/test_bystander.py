"""A recorded program does what it would do unrecorded, and its trace survives whatever that is."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from support import COMMAND, PRODUCT, product, record_script, run, script, total_flops
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchflops

START = f"import os, signal, sys, threading, time, torch\n{PRODUCT}\n"
READY = 'os.write(1, b"ready\\n")\n'


def started(command):
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0)
    assert os.read(process.stdout.fileno(), 6) == b"ready\n", process.stderr.read()
    return process


def recording(program, *options):
    return [*COMMAND, "record", "-o", "run.parquet", *options, program]


def outcome(command, number):
    with started(command) as process:
        if number:
            time.sleep(0.3)
            process.send_signal(number)
        try:
            return process.communicate(timeout=60)[0], process.returncode
        finally:
            process.kill()


def behaves_the_same(body, number=None):
    program = script(START + READY * ("ready" not in body) + textwrap.dedent(body))
    plain = outcome([sys.executable, program], number)
    assert outcome(recording(program), number) == plain
    assert total_flops(torchflops.analyze("run.parquet")) >= 240
    return plain


def test_it_sees_its_own_main_module_threads_functions_and_handlers():
    for shadow in ("psutil", "click", "msgspec", "pyarrow"):
        script("OWN = True", f"{shadow}.py")
    output, status = behaves_the_same("""
        import pickle, msgspec, psutil, pyarrow, click, warnings
        print(psutil.OWN, click.OWN, msgspec.OWN, pyarrow.OWN, type(__builtins__), sorted(globals()), sys.path)
        print(threading.enumerate() == [threading.main_thread()], sys.getprofile(), sys._getframe().f_back)
        print([signal.getsignal(each) for each in sorted(signal.valid_signals())], signal.pthread_sigmask(0, []))
        for function in (os.system, os._exit, os.kill, threading.Thread.start, torch.nn.Linear(2, 2).__call__):
            print(pickle.loads(pickle.dumps(function)).__name__)
        class Deep(torch.nn.Module):
            def forward(self):
                print(sys._getframe(3).f_code.co_name)
        Deep()()
        try:
            os.wait()
        except ChildProcessError:
            print("no children")
    """)
    assert status == 0 and output.endswith("<module>\nno children\n")


def test_the_environments_own_sitecustomize_still_runs():
    Path("site").mkdir()
    script("import builtins; builtins.CUSTOMISED = True", "site/sitecustomize.py")
    done, _ = record_script(START + "print(CUSTOMISED)", env=os.environ | {"PYTHONPATH": "site"})
    assert done.stdout == "True\n"


@pytest.mark.parametrize(
    "number, waiting",
    [
        (signal.SIGTERM, "torch.futures.Future().wait()"),
        (signal.SIGHUP, "time.sleep(60)"),
        (signal.SIGUSR1, "time.sleep(60)"),
        (signal.SIGTERM, "time.sleep(0.5); print('ran on')"),
    ],
)
def test_a_signal_ends_it_where_it_is(number, waiting):
    body = f"for _ in range(5000): {PRODUCT}\n{READY}{waiting}"
    assert behaves_the_same(body, number) == ("", -number)
    assert signal.Signals(number).name in torchflops.analyze("run.parquet").notes[0]


@pytest.mark.parametrize(
    "installing",
    [
        "before = signal.signal(signal.SIGTERM, handler)",
        "before = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and signal.signal(signal.SIGTERM, handler)",
    ],
)
def test_its_own_handler_saves_its_checkpoint(installing):
    body = f"""
        stopping = threading.Event()
        def handler(number, frame):
            stopping.set()
            callable(before) and before(number, frame)
        {installing}
        os.write(1, b"ready\\n")
        stopping.wait(30)
        print("checkpoint saved")
    """
    assert behaves_the_same(body, signal.SIGTERM) == ("checkpoint saved\n", 0)


def test_a_handler_that_is_set_and_taken_back_costs_no_trace():
    body = f"signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))\n{READY}time.sleep(60)"
    assert behaves_the_same(body, signal.SIGTERM) == ("", -signal.SIGTERM)


def test_a_handler_set_in_the_window_outlasts_it():
    with torchflops.record("run.parquet"):
        product()
        previous = signal.signal(signal.SIGHUP, lambda *_: Path("handled").touch())
    signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous)
    assert Path("handled").exists()


def test_sigterm_ends_even_a_program_that_never_lets_go_of_the_gil():
    assert outcome(recording(script(START + READY + "sum(range(10**13))")), signal.SIGTERM)[1] < 0


def test_a_timeout_from_a_signal_handler_is_never_swallowed():
    body = """
        def timeout(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, timeout)
        model, caught = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(50))), 0
        for _ in range(60):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                for _ in range(20000):
                    model(None)
            except TimeoutError:
                caught += 1
        print(caught)
    """
    assert behaves_the_same(body) == ("60\n", 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_during_the_save_lose_nothing(number):
    program = script(f"{START}{READY}for _ in range(60000): {PRODUCT}\ntime.sleep(60)")
    with started(recording(program, "--max-ops", "60000")) as process:
        assert "saving" in process.stderr.readline()
        for _ in range(3):
            os.killpg(process.pid, number)
            time.sleep(0.05)
        process.communicate(timeout=60)
    assert process.returncode == -number and total_flops(torchflops.analyze("run.parquet")) > 240 * 3000


def test_ctrl_c_during_a_blocks_save_is_raised_afterwards():
    body = f"""
        import torchflops
        try:
            with torchflops.record("block.parquet"):
                for _ in range(5000): {PRODUCT}
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                signal.setitimer(signal.ITIMER_REAL, 0.05)
        except KeyboardInterrupt:
            print(torchflops.analyze("block.parquet").summary["totals"]["flops"])
    """
    program = script(START + textwrap.dedent(body))
    assert subprocess.run([sys.executable, program], capture_output=True, text=True).stdout == "1200000\n"


def test_it_may_remove_its_temporary_folder_and_the_outputs():
    for folder in ("scratch", "out"):
        Path(folder).mkdir()
    program = script(START + "import shutil\nshutil.rmtree(os.environ['TMPDIR']), shutil.rmtree('out')")
    run("record", "-o", "out/run.parquet", program, env=os.environ | {"TMPDIR": os.path.abspath("scratch")})
    assert total_flops(torchflops.analyze("out/run.parquet")) == 240 and os.listdir("out") == ["run.parquet"]


def test_a_trace_that_cannot_be_written_leaves_torchs_export():
    done = run("record", "--force", "-o", "run.parquet", script(START + "os.makedirs('run.parquet/rank0.parquet/x')"))
    (kept,) = Path().glob("torchflops-*")
    assert kept.name in done.stderr and total_flops(torchflops.analyze(kept)) == 240


def test_forked_workers_end_at_once_and_do_not_grow():
    body = """
        import multiprocessing, resource
        context = multiprocessing.get_context("fork")
        for _ in range(20):
            child = context.Process(target=sum, args=[range(10**12)])
            child.start(), child.terminate(), child.join(3)
            assert child.exitcode == -signal.SIGTERM
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return 20000
            def __getitem__(self, index):
                return (torch.ones(2, 2) @ torch.ones(2, 2)).flip(0), resource.getrusage(0).ru_maxrss
        sizes = [size[0] for _, size in torch.utils.data.DataLoader(Rows(), 100, num_workers=1)]
        print(bool(sizes[-1] - sizes[5] < 20_000))
    """
    assert behaves_the_same(body) == ("True\n", 0)
    assert [path.name for path in Path().glob("*.parquet")] == ["run.parquet"]


@pytest.mark.parametrize(
    "program",
    [
        f"import atexit\natexit.register(lambda: {PRODUCT})\nimport torch",
        f"import _thread, time, torch\n_thread.start_new_thread(lambda: {PRODUCT}, ())\ntime.sleep(1)",
    ],
)
def test_work_in_odd_places_is_recorded(program):
    assert total_flops(record_script(program)[1]) == 240


def test_checkpoints_that_stop_early_never_crash(recorded):
    layer, x = nn.Linear(4, 4), torch.ones(2, 4, requires_grad=True)

    def work():
        for _ in range(500):
            checkpoint(lambda t: layer(t).sin(), x, use_reentrant=False).sum().backward()

    assert total_flops(recorded(work)) == 500 * 4 * 64


class Overriding(nn.Linear):
    def __call__(self, x):
        return super().__call__(x)


class Explicit(nn.Linear):
    def __call__(self, x):
        return nn.Module.__call__(self, x)


class Calling(nn.Sequential):
    def forward(self, x):
        return self[0].__call__(x)


@pytest.mark.parametrize("compiled_first", [True, False])
@pytest.mark.parametrize("layer", [Overriding, Explicit, lambda *sizes: Calling(nn.Linear(*sizes))])
def test_dynamo_guards_on_the_same_things_before_during_and_after(layer, compiled_first):
    torch.compiler.reset()
    graphs, eager, x = [], nn.Sequential(layer(4, 4), layer(4, 4)), torch.ones(1, 4)
    model = torch.compile(eager, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    if compiled_first:
        model(x)
    with torchflops.record("run.parquet"):
        for _ in range(3):
            model(x), eager(x)
    model(x)
    assert len(graphs) == 1 and total_flops(torchflops.analyze("run.parquet")) == 6 * 64


def test_export_gives_the_same_graph(recorded):
    model, graphs = nn.Sequential(Overriding(4, 4)), []

    def export():
        graphs.extend(str(torch.export.export(model, (torch.ones(1, 4),), strict=each).graph) for each in (True, False))

    export()
    recorded(export)
    assert graphs[:2] == graphs[2:]


def test_many_models_do_not_each_cost_a_walk_of_the_heap(recorded):
    walks = []
    sys.addaudithook(lambda event, _: event == "gc.get_objects" and walks.append(event))
    report = recorded(lambda: [nn.Linear(4, 4)(torch.ones(1, 4)) for _ in range(500)])
    assert total_flops(report) == 500 * 32 and len(walks) < 20


def test_unnamed_recordings_never_collide():
    assert len({torchflops.record().path for _ in range(20)}) == 20


def test_dynamic_shapes_stay_dynamic(recorded):
    torch.compiler.reset()
    graphs, layer = [], nn.Linear(4, 4)
    model = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True)

    def work():
        for rows in range(2, 14):
            model(torch.ones(rows, 4))
        exported = torch.export.export(layer, (torch.ones(4, 4),), dynamic_shapes=({0: torch.export.Dim("rows")},))
        assert exported.module()(torch.ones(20, 4)).shape == (20, 4)

    assert total_flops(recorded(work)) == 32 * (sum(range(2, 14)) + 20) and len(graphs) == 2


def test_profiler_flops_are_what_torch_itself_estimates(recorded):
    convolution, linear = nn.Conv2d(4, 6, (3, 2), stride=2, padding=(1, 0), groups=2), nn.Linear(5, 7)

    def work():
        x = linear(convolution(torch.ones(2, 4, 9, 10)))
        (torch.baddbmm(torch.ones(1), x[0], x[0].mT) * 2 + x[0] @ x[0].mT).sum().backward()

    with torch.profiler.profile(with_flops=True) as stock:
        work()
    assert recorded(work).summary["totals"]["profiler_flops"] == sum(event.flops or 0 for event in stock.events())


def test_busy_threads_never_turn_sigterm_into_a_crash():
    body = f"""
        import multiprocessing
        def nest(depth):
            return depth and nest(depth - 1)
        def work(ready):
            threading.Thread(target=lambda: [nest(50) for _ in iter(int, 1)], daemon=True).start()
            {PRODUCT}, ready.set(), time.sleep(60)
        context = multiprocessing.get_context("fork")
        for _ in range(6):
            child = context.Process(target=work, args=[ready := context.Event()])
            child.start(), ready.wait(), child.terminate(), child.join()
            print(child.exitcode)
    """
    assert behaves_the_same(READY + textwrap.dedent(body)) == ("-15\n" * 6, 0)


@pytest.mark.parametrize("ignoring", ["signal.signal(15, signal.SIG_IGN)", "ctypes.CDLL(None).signal(15, 1)"])
def test_a_signal_that_the_program_ignores_is_no_reason_to_end_it(ignoring):
    body = f"import ctypes\n{ignoring}\n{READY}time.sleep(1)\nprint('alive')"
    assert behaves_the_same(body, signal.SIGTERM) == ("alive\n", 0)


def test_faulthandler_may_chain_to_the_default():
    program = script(f"{START}import faulthandler\nfaulthandler.register(15, chain=True)\n{READY}time.sleep(20)")
    assert outcome(recording(program), signal.SIGTERM) == ("", -signal.SIGTERM)


def test_descriptors_that_the_program_closes_and_reuses_are_left_alone():
    body = """
        os.closerange(3, 256)
        files = [open(f"{number}.txt", "w") for number in range(100)]
    """
    behaves_the_same(body)
    assert not any(path.read_text() for path in Path().glob("*.txt"))


def test_messages_go_to_the_first_stderr():
    done, _ = record_script(START + "os.dup2(os.open('log', os.O_WRONLY | os.O_CREAT), 2)")
    assert "saved" in done.stderr and not Path("log").read_text()


def test_compiled_code_on_another_thread_hides_no_optimizer_step():
    done, report = record_script("""
        import threading, time, torch
        model = torch.nn.Linear(4, 4)
        optimizer, inside, ended = torch.optim.SGD(model.parameters()), threading.Event(), threading.Event()
        waiting = torch.compile(lambda: torch.compiler.disable(lambda: (inside.set(), ended.wait()))(), backend="eager")
        for step in range(6):
            model(torch.ones(1, 4)).sum().backward()
            optimizer.step()
            if step == 0:
                threading.Thread(target=waiting).start(), inside.wait()
        ended.set()
    """)
    assert report.by("step").dropna(subset="step").flops.tolist() == [64] * 5 and "another thread" in done.stderr


@pytest.mark.parametrize("work", ["pass", "model(x)"])
def test_a_forked_child_exits_with_its_own_status_and_output(work):
    program = f"""
        import ctypes, os, sys, torch
        model, x = torch.nn.Linear(4, 4), torch.ones(1, 4)
        model(x)
        if os.fork() == 0:
            {work}
            ctypes.CDLL(None).printf(b"from C ")
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run("record", "-o", "run.parquet", script(program)).stdout == "from C 7\n"
