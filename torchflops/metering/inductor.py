"""Follows Inductor's graphs, and counts the kernels that it generated in place of operators."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch

from torchflops import markers
from torchflops.analysis.devices.kernels import classify
from torchflops.capture.data.block_masks import BlockMasks
from torchflops.capture.observers.cpp_kernels import cpp_kernels_in, follow_compiled_graphs, is_all_cpp, replace_global
from torchflops.capture.observers.observer import Span
from torchflops.capture.observers.triton import InductorKernel, described
from torchflops.metering.calls import CPU, Call, Calls, call_of, device_of, signature
from torchflops.metering.journal import Ending, Journal
from torchflops.metering.log import Segment

_ALL_CPP = "code from cpp_wrapper or AOTInductor cannot be counted"


class _Watched:
    """Stands in for a Triton kernel in one module. The kernel itself stays as it is, since Inductor pickles it."""

    def __init__(self, kernel: Any, spanned: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._kernel, self.run = kernel, spanned(lambda *args, **kwargs: kernel.run(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)


class Inductor:
    def __init__(self, journal: Journal, calls: Calls) -> None:
        self._journal, self._calls, self._observer = journal, calls, journal.observer
        self._graphs: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._modules: WeakSet[Any] = WeakSet()
        self._masks = BlockMasks(journal.readings, lambda: journal.steps)
        follow_compiled_graphs(self._observer, self._on_graph, self._on_package)

    def _on_package(self, *_: object, **__: object) -> None:
        self._journal.log.spoiled = _ALL_CPP

    def _on_graph(self, graph: Any, inputs: list[Any], *_: object) -> Span:
        journal, was_running = self._journal, self._journal.runs_compiled_graph
        if self._graphs.get(id(graph)) is not graph:
            if is_all_cpp(graph.source_code or ""):
                self._on_package()
            else:
                self._graphs[id(graph)] = graph
                self._watch_new_modules()
        journal.has_compiled = True
        sizes = [each for each in inputs if type(each) is int]
        journal.begin(Segment("compiled", (id(graph), sizes), journal.log.segments[-1].evaluating))
        journal.runs_compiled_graph = True
        return Ending(self._observer, lambda _: setattr(journal, "runs_compiled_graph", was_running))

    def _watch_new_modules(self) -> None:
        """A graph does not tell its module where CUDA graphs wrap it."""
        for module in sys.modules["torch._inductor.codecache"].PyCodeCache.modules:
            if module not in self._modules and "extern_kernels" in (names := vars(module)):
                self._modules.add(module)
                self._watch_triton_kernels(names)
                if any(name.startswith("cpp_") for name in names):
                    self._watch_cpp_kernels(names)

    def _watch_triton_kernels(self, names: dict[str, Any]) -> None:
        for variable, kernel in list(names.items()):
            if (
                variable.startswith(markers.INDUCTORS_OWN)
                and classify((known := described(kernel)).name).role == "math"
            ):
                spanned = partial(self._observer.spanned, span_of=partial(self._on_triton_kernel, known))
                replace_global(self._observer, names, variable, _Watched(kernel, spanned))

    def _on_triton_kernel(self, kernel: InductorKernel, *args: Any, **_: object) -> Span | None:
        if self._journal.is_ignored():
            return None
        with torch._C.DisableTorchFunction():
            if not (call := self._calls.get(key := (kernel.label, *map(signature, args)))):
                attributes = {"parameters": kernel.parameters, "constants": kernel.constants}
                call = self._calls.learn(key, call_of(kernel.name, device_of(args), list(args), attributes))
            reading = None
            if "KV_NUM_BLKS" in kernel.constants:
                by_name = dict(zip(kernel.parameters, args, strict=False))
                reading = self._masks.on_kernel(kernel.name, by_name, kernel.constants)
        return self._journal.running(call, reading=reading)

    def _watch_cpp_kernels(self, names: dict[str, Any]) -> None:
        with open(names["__file__"], encoding="utf-8") as file:
            source = file.read()
        for variable, name, attributes in cpp_kernels_in(source):
            if (call := call_of(name, CPU, [], attributes)).work.basis == "unknown":
                span_of = partial(self._on_cpp_kernel, call)
                replace_global(self._observer, names, variable, self._observer.spanned(names[variable], span_of))

    def _on_cpp_kernel(self, call: Call, *_: object) -> Span | None:
        return None if self._journal.is_ignored() else self._journal.running(call)
