"""Marks the C++ kernels that Inductor generates for a CPU, which leave no event of their own."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import profiler

from torchflops import markers
from torchflops.capture.marks import mark
from torchflops.capture.observers.observer import Observer, Span

_KERNEL = re.compile(r"^(cpp_\w+) = async_compile\.cpp_pybinding\((.*?)'''\)$", re.M | re.S)
_MATRIX_CODE = re.compile(r"micro_gemm|brgemm|cpublas::")
_SEEN = "_torchflops_saw_this"


def watch_cpp_kernels(observer: Observer) -> None:
    def all_cpp(*_: object, **__: object) -> Span:
        """Where C++ also calls the kernels, only the whole call can be marked."""
        return mark("op", markers.CPP_WRAPPER)

    def on_graph(graph: Any, /, *_: object, **__: object) -> Span | None:
        if not profiler._is_profiler_enabled:
            return None
        source, names = graph.source_code or "", getattr(graph.current_callable, "__globals__", {})
        if is_all_cpp(source):
            return all_cpp()
        if _SEEN not in names and "cpp_pybinding" in source and "call" in names:
            replace_global(observer, names, _SEEN, True)
            for variable, name, attributes in cpp_kernels_in(source):
                label = markers.encode("op", name, **attributes)
                replace_global(observer, names, variable, _marked(names[variable], label))
        return None

    follow_compiled_graphs(observer, on_graph, all_cpp)


def follow_compiled_graphs(
    observer: Observer, on_graph: Callable[..., Span | None], on_package: Callable[..., Span | None]
) -> None:
    """Around each call of one of Inductor's graphs, and of a model that AOTInductor has compiled."""
    observer.when_imported(
        "torch._inductor.output_code", lambda module: observer.around(module.CompiledFxGraph, "__call__", on_graph)
    )
    observer.when_imported(
        "torch.export.pt2_archive._package",
        lambda module: observer.around(module.AOTICompiledModel, "__call__", on_package),
    )


def is_all_cpp(source: str) -> bool:
    return "CppWrapperCodeCache" in source


def cpp_kernels_in(source: str) -> Iterator[tuple[str, str, dict[str, bool]]]:
    """Each one's variable in the generated module, its name as an operator, and what its code shows."""
    for variable, code in _KERNEL.findall(source):
        name = "cpp_fused_" + variable.removeprefix("cpp_").removeprefix("fused_")
        yield variable, name, {"reduces": "tmp_acc" in code, "matrix_code": bool(_MATRIX_CODE.search(code))}


def replace_global(observer: Observer, names: dict[str, Any], name: str, value: object) -> None:
    before = {name: names[name]} if name in names else {}

    @observer.undo.callback
    def restore() -> None:
        if names[name] is value:  # or else another observer's is over ours
            names.update(before) if before else names.pop(name)

    names[name] = value


def _marked(kernel: Callable[..., Any], label: str) -> Callable[..., Any]:
    def marked(*args: Any) -> Any:
        with torch._C._profiler._RecordFunctionFast(label):
            return kernel(*args)

    return marked
