"""This machine's processors, found without importing torch."""

import platform
import re
from contextlib import suppress
from pathlib import Path

import pynvml

from torchflops.trace.metadata import Gpu


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.M) if cpuinfo.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def installed_gpus() -> list[Gpu]:
    """NVIDIA's, as its driver lists them."""
    gpus = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            gpus.append(Gpu(index, pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(index))))
        pynvml.nvmlShutdown()
    return gpus
