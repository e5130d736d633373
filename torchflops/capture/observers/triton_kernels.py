"""Marks each launch of a hand-written Triton kernel with its grid and integer arguments, and keeps its IR."""

import re
import sys
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.autograd import profiler

from torchflops import markers
from torchflops.capture.lines import with_line
from torchflops.capture.observers.observer import Observer, Span
from torchflops.capture.steps.census import live_objects

_LOCATION = re.compile(r" loc(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))")
_STEERS_OR_MULTIPLIES = re.compile(r"tt\.(dot|func|call|return)|scf\.|cf\.|[{}]$|^\s*[}^]")
_DECLARED = ("flops", "flops4", "flops8", "flops16", "flops32", "flops64", "bytes")
_LAUNCH_ARGUMENTS = 9  # the grid, the stream, the function, two kinds of metadata and two hooks


def watch_triton_kernels(observer: Observer, programs: dict[str, dict[str, Any]]) -> None:
    """`programs` gets what is known of each kernel, by its hash."""

    def span_of(kernel: Any, args: tuple[Any, ...]) -> Span:
        if kernel.hash not in programs:
            programs[kernel.hash] = program_of(kernel)
        launch = launch_of(kernel, args) | _declared(args[6])
        marker = markers.encode("op", markers.TRITON + kernel.name, program=kernel.hash, **launch)
        return torch._C._profiler._RecordFunctionFast(with_line(marker, sys._getframe()))

    follow_triton_kernels(observer, span_of, lambda: profiler._is_profiler_enabled)


def follow_triton_kernels(
    observer: Observer, on_launch: Callable[[Any, tuple[Any, ...]], Span | None], is_wanted: Callable[[], bool]
) -> None:
    """`on_launch` gets the compiled kernel and its launcher's arguments."""
    kernels: WeakKeyDictionary[Any, Callable[[], Any]] = WeakKeyDictionary()

    def kernel_of(launcher: Any) -> Any:
        """Inductor keeps only the launcher, and may have taken it before we came."""
        for generation in range(3 * (launcher not in kernels)):
            for each in live_objects({id(sys.modules["triton.compiler.compiler"].CompiledKernel)}, generation):
                if own := vars(each).get("_run", vars(each).get("run")):
                    kernels[own] = ref(each)
            if launcher in kernels:
                break
        return kernels.setdefault(launcher, lambda: None)()

    def span_of(launcher: Any, /, *args: Any) -> Span | None:
        if not (is_wanted() and (kernel := kernel_of(launcher))) or kernel.name.startswith(markers.INDUCTORS_OWN):
            return None
        return on_launch(kernel, args)

    for maker, name in (("nvidia", "CudaLauncher"), ("amd", "HIPLauncher")):
        observer.when_imported(
            f"triton.backends.{maker}.driver",
            partial(lambda name, driver: observer.around(getattr(driver, name), "__call__", span_of), name),
        )


def launch_of(kernel: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    kinds, values = kernel.src.signature, args[_LAUNCH_ARGUMENTS:]
    given = zip(kinds, values, strict=True) if len(values) == len(kinds) else ()
    scalars = {name: value if isinstance(value, int) else None for name, value in given if kinds[name] != "constexpr"}
    return {"grid": list(map(int, args[:3])), "scalars": scalars}


def program_of(kernel: Any) -> dict[str, Any]:
    """Of the IR, only the products and what steers them. Its locations name files of this machine."""
    lines = (_LOCATION.sub("", line).partition(" //")[0] for line in kernel.asm.get("ttir", "").splitlines())
    kept = [line.strip() for line in lines if "tensor<" not in line or _STEERS_OR_MULTIPLIES.search(line)]
    code = kernel.asm.get("ptx") or kernel.asm.get("amdgcn", "")
    return {
        "ir": "\n".join(line for line in kept if line and not line.startswith("#")),
        "matrix_instructions": sorted(
            set(re.findall(r"\b(?:wgmma\.mma|tcgen05\.mma|mma\.sync|v_mfma|v_wmma)[\w.:]*", code))
        ),
    }


def _declared(metadata: Any) -> dict[str, Any]:
    """What the kernel's own `launch_metadata` says, as Proton reads it. That may wait for the GPU."""
    if not getattr(metadata, "extras", None) or torch.cuda.is_current_stream_capturing():
        return {}
    try:
        said = metadata.get()
    except Exception:  # the program's own function, which it never calls without a profiler
        return {}
    return {"declared": {name: int(said[name]) for name in _DECLARED if isinstance(said.get(name), Real)}}
