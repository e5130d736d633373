"""What torch knows of this process and its machine, for a trace's metadata."""

import platform
import re
from typing import Any

import torch


def blas_name() -> str:
    config = torch.__config__.show()
    blas = re.search(r"BLAS_INFO=(\w+)", config)
    names = [{"mkl": "MKL", "open": "OpenBLAS"}.get(blas[1], blas[1]) if blas else "unknown"]
    names += ["oneDNN for some 16-bit and int8 products"] * torch.backends.mkldnn.is_available()
    return f"{', '.join(names)} ({torch.backends.cpu.get_cpu_capability()})"


def used_gpus() -> list[int]:
    """Those that torch has allocated on. This asks nothing of CUDA until the program has."""
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)]


def gpus_with_a_context() -> list[int]:
    """Those that any library works on. Touching another would make a context there, which takes memory."""
    if not torch.cuda.is_available() or torch.cuda._is_in_bad_fork():
        return []
    has_context = vars(torch._C).get("_cuda_hasPrimaryContext")
    return list(filter(has_context, range(torch.cuda.device_count()))) if has_context else used_gpus()


def process_facts() -> dict[str, Any]:
    """Fields of a trace's metadata."""
    gpus = used_gpus()
    return {
        "versions": {"torch": str(torch.__version__), "python": platform.python_version()},
        "cpu_threads": torch.get_num_threads(),
        "peak_allocated_bytes": max(map(torch.cuda.max_memory_allocated, gpus), default=None),
        "peak_reserved_bytes": max(map(torch.cuda.max_memory_reserved, gpus), default=None),
    }
