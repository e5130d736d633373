"""`bench`: plans the cases, runs them, saves the trace, and returns its analysis."""

import dataclasses
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from torchflops.analysis.devices.choice import choose_hardware
from torchflops.analysis.devices.device_file import device_file_text
from torchflops.analysis.metrics.digest import Digest
from torchflops.analysis.metrics.job import Job
from torchflops.analysis.reports.views.bench import bench_results
from torchflops.api import Report, report_on
from torchflops.benchmark import gemm, plan, ranks
from torchflops.benchmark.ceilings import ceiling_tasks, measured_hardware
from torchflops.benchmark.plan import Choices
from torchflops.benchmark.runner import Runner
from torchflops.capture.machine import blas_name, process_facts
from torchflops.capture.saving.assembly import described, joined
from torchflops.capture.session import check_no_profiler
from torchflops.errors import TorchflopsError, WrongResultError, plural
from torchflops.files import StrPath, checked_output, write_text
from torchflops.launcher import Place, this_place, trace_path
from torchflops.readers.opened import Progress
from torchflops.trace import Trace
from torchflops.trace.parquet import write_parquet

# A size that the user named may take this many budgets for one product; one that we chose, only one.
_PATIENCE_FOR_NAMED_SIZES = 40


def bench(
    path: StrPath | None = None,
    *,
    sizes: Choices = None,
    shapes: Choices = None,
    shapes_from: StrPath | None = None,
    precisions: Choices = None,
    device: Choices = None,
    batch: Choices = None,
    layouts: Choices = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    threads: Choices = None,
    cache: Choices = "warm",
    mode: Choices = "burst",
    transfers: bool = False,
    fast_accumulation: bool = False,
    budget: float = 0.25,
    ceilings: StrPath | None = None,
    hardware: StrPath | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Measures GEMMs and returns the report; `report.by("bench")` has a row for each case.

    Each choice takes one value, a list, or text as the command line does. `budget` is the seconds for each case.
    With `ceilings`, it searches for the device's best rates instead and saves them there as a device file.
    Raises WrongResultError, after saving the trace, if a product's result is wrong.
    """
    if not 0 < budget < math.inf:
        raise TorchflopsError("the budget must be a positive number of seconds")
    named = [plan.Shape(n, n, n) for n in plan.parse_sizes(sizes)] + [
        plan.parse_shape(each) for each in plan.listed(shapes)
    ]
    sweep = plan.Sweep(
        shapes=named + (plan.heaviest_shapes(shapes_from) if shapes_from else []),
        precisions=plan.parse_precisions(precisions),
        batches=[plan.positive(each, "a batch") for each in plan.listed(batch)],
        layouts=plan.chosen(layouts, ("nn", "nt", "tn", "tt"), "layout"),
        threads=[plan.positive(each, "a number of threads") for each in plan.listed(threads)],
        caches=plan.chosen(cache, ("warm", "cold"), "cache state"),
        modes=plan.chosen(mode, ("burst", "sustained"), "mode"),
        alpha=alpha,
        beta=beta,
        transfers=transfers,
        fast_accumulation=fast_accumulation,
    )
    place = this_place()
    devices = _devices(device or ("cpu" if sweep.threads else None), place)
    if ceilings and (sweep.shapes or len(devices) > 1 or place.world_size > 1):
        raise TorchflopsError("the ceiling search picks its own shapes, on one device, in one process")
    if transfers and devices == ["cpu"]:
        raise TorchflopsError("transfers need a GPU")
    peaks = choose_hardware(hardware) if hardware else None
    device_file = checked_output(ceilings, overwrite=overwrite) if ceilings else None
    output = trace_path(path, place, stem="gemm", overwrite=overwrite)
    checked_output(output, overwrite=True, inputs=[shapes_from] if shapes_from else [])
    check_no_profiler()

    runner = Runner(budget, budget * (_PATIENCE_FOR_NAMED_SIZES if sweep.shapes else 1))
    tasks = (
        list(ceiling_tasks(runner, devices[0], sweep.precisions))
        if ceilings
        else _sweep_tasks(runner, sweep, devices, place)
    )
    with ranks.process_group(place, devices[-1], output.parent):
        try:
            for done, task in enumerate(tasks, 1):
                task()
                if progress:
                    progress(done, len(tasks))
        except KeyboardInterrupt:
            _save(runner, devices, place, output, overwrite, ["The benchmark was interrupted."])
            raise
        report = report_on(_save(runner, devices, place, output, overwrite, []), str(output), peaks)
        if place.world_size > 1:
            job = Job(Digest.merged(ranks.from_all_ranks(report.results.job.digest)), [], None)
            report = Report(dataclasses.replace(report.results, job=job), report.inputs)
    results = bench_results(report.results)
    if wrong := sum(row["wrong"] for row in results):
        raise WrongResultError(f"{plural(wrong, 'case')} gave a wrong result", report)
    if device_file:
        if not (measured := measured_hardware(results, devices[0])).tflops:
            reason = next((row["skipped"] for row in results if row["skipped"]), "no product had a known unit")
            raise TorchflopsError(f"no peak was measured, so {device_file} was not written: {reason}")
        write_text(device_file, [device_file_text(measured)])
    return report


def _devices(choices: Choices, place: Place) -> list[str]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = [str(each).lower() for each in plan.listed(choices)] or ["cuda" if gpus else "cpu"]
    devices = []
    for name in ",".join(names).replace("both", "cpu,cuda").split(","):
        if not re.fullmatch(r"cpu|cuda(:\d{1,4})?", name):
            raise TorchflopsError(f"unknown device {name!r}; choose cpu, cuda, cuda:N or both")
        name = f"cuda:{place.local_rank % max(gpus, 1)}" if name == "cuda" else name
        if name != "cpu" and int(name.partition(":")[2]) >= gpus:
            raise TorchflopsError(f"there is no {name}: torch sees {plural(gpus, 'GPU')}")
        devices.append(name)
    return list(dict.fromkeys(devices))


def _sweep_tasks(runner: Runner, sweep: plan.Sweep, devices: list[str], place: Place) -> list[Callable[[], None]]:
    sizes = sorted({size for device in devices for size in (plan.CPU_SIZES if device == "cpu" else plan.GPU_SIZES)})
    cases = [case for device in devices for case in sweep.cases(device, torch.get_num_threads(), sizes)]
    splits = sweep.precisions if place.world_size > 1 else []
    return [
        *(partial(runner.run_gemm, case) for case in cases),
        *(partial(ranks.run_split, runner, each) for each in splits),
    ]


def _save(runner: Runner, devices: list[str], place: Place, output: Path, overwrite: bool, notes: list[str]) -> Trace:
    trace = joined(runner.traces)
    largest = {
        device: {
            each: gemm.largest_square(device, each)
            for each in dict.fromkeys(
                case.precision for case in runner.cases if case.device == device and not case.skipped
            )
        }
        for device in devices
    }
    metadata = replace(
        described(trace.metadata, "bench", place, process_facts()),
        bench_cases=runner.cases,
        largest_square={device: sizes for device, sizes in largest.items() if sizes},
        blas=blas_name() if "cpu" in devices else None,
        complete=not notes,
        notes=[*notes, *dict.fromkeys(runner.notes)],
    )
    write_parquet(trace := Trace(trace.events, metadata), output, overwrite=overwrite)
    return trace
