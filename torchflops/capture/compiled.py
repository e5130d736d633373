"""Follows CUDA graphs and Inductor's Triton kernels, whose work the profiler alone does not describe."""

import itertools
import re
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._C._autograd import _record_function_with_args_enter, _record_function_with_args_exit
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from torchflops import markers
from torchflops.capture.dynamo import never_compiled
from torchflops.capture.op_counter import OperatorCounter
from torchflops.capture.patching import patch, when_imported
from torchflops.capture.step_finder import StepFinder
from torchflops.capture.window import OPTIMIZER
from torchflops.columns import Table

_OPERATORS_PER_KERNEL = 2
_TYPICAL_GRAPH = 200
_PARAMETERS = re.compile(r"^def \w+\((.*?)\):", re.M | re.S)
_CONSTANT = re.compile(r"^    ([A-Z][A-Z_\d]*)(?: ?: tl\.constexpr)? = ([\w*+ '\"]+?) *(?:#.*)?$", re.M)


def watch_graphs(
    undo: ExitStack, steps: StepFinder, profile_capture: Callable[[ExitStack], None], budget: OperatorCounter | None
) -> None:
    """Marks each capture and replay with its graph's number. `profile_capture` has the profiler run until undone."""
    graph_type, serial = torch.cuda.CUDAGraph, itertools.count()
    begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay
    numbers: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
    holds_optimizer: set[str] = set()
    operators: dict[str, OperatorCounter] = {}
    capture = ExitStack()

    @never_compiled
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        numbers[graph] = str(next(serial))
        with ExitStack() as starting:
            starting.callback(setattr, steps, "capturing", False)
            steps.capturing, steps.captured_optimizer = True, False
            profile_capture(starting)
            starting.enter_context(_RecordFunctionFast(markers.encode("capture", numbers[graph])))
            counter = operators[numbers[graph]] = OperatorCounter()
            starting.callback(counter.stop)
            counter.start()
            begin(graph, *args, **kwargs)
            capture.push(starting.pop_all())

    @never_compiled
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
        with capture:
            end(graph, *args, **kwargs)
            if steps.captured_optimizer and graph in numbers:
                holds_optimizer.add(numbers[graph])

    @never_compiled
    def marked_replay(graph: Any) -> None:
        number = numbers.setdefault(graph, "captured elsewhere")
        steps.on_replay(graph)
        with _RecordFunctionFast(markers.encode("replay", number)):
            replay(graph)
        if budget and profiler._is_profiler_enabled:  # a replay calls no operator, but its kernels fill the trace
            budget.replayed += (
                operators[number].calls // _OPERATORS_PER_KERNEL + 1 if number in operators else _TYPICAL_GRAPH
            )
        if number in holds_optimizer:
            steps.advance(OPTIMIZER)

    for name, replacement in (
        ("capture_begin", capture_begin),
        ("capture_end", capture_end),
        ("replay", marked_replay),
    ):
        patch(undo, graph_type, name, replacement)


def only_the_capture(events: Table) -> Table:
    """Of a profile taken for a capture's sake alone, what the capture needs: none of it ran."""
    began = events.start_ns[events.name.test(lambda name: "StreamBeginCapture" in name)].min(initial=2**63 - 1)
    ended = events.start_ns[events.name.test(lambda name: "StreamEndCapture" in name)].max(initial=0)
    during = (
        (events.start_ns >= began)
        & (events.start_ns <= ended)
        & events.category.isin("op", "runtime", "module", "region")
    )
    return events[during | events.category.isin("capture")]


def watch_triton(undo: ExitStack) -> None:
    """Over all threads, torch drops the arguments of Inductor's own marks. Ours have them, and a template's sizes."""

    def watch(module: ModuleType) -> None:
        run = module.CachingAutotuner.run
        labels: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

        def marked_run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if not profiler._is_profiler_enabled:
                return run(kernel, *args, **kwargs)
            label = labels.get(kernel) or labels.setdefault(kernel, _label(kernel))
            arguments = (
                each
                if isinstance(each, torch.Tensor | float) or (isinstance(each, int) and abs(each) < 2**63)
                else None
                for each in args
            )
            handle = _record_function_with_args_enter(label, *arguments)
            try:
                return run(kernel, *args, **kwargs)
            finally:
                _record_function_with_args_exit(handle)

        patch(undo, module.CachingAutotuner, "run", marked_run)
        patch(undo, module, "autograd_profiler", SimpleNamespace(_is_profiler_enabled=False))

    when_imported(undo, "torch._inductor.runtime.triton_heuristics", watch)


def _label(kernel: Any) -> str:
    name, source = kernel.inductor_meta.get("kernel_name", "triton kernel"), getattr(kernel.fn, "src", "")
    if not (name.startswith("triton_tem") and (parameters := _PARAMETERS.search(source))):
        return markers.encode("op", name)
    names = [each.partition(":")[0].strip() for each in parameters[1].split(",") if "constexpr" not in each]
    return markers.encode("op", name, parameters=names, constants=dict(reversed(_CONSTANT.findall(source))))
