"""This machine's processors, found without importing torch."""

import platform
import re
from contextlib import suppress
from pathlib import Path

from torchflops import nvml
from torchflops.errors import TorchflopsError
from torchflops.trace.metadata import Gpu


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.M) if cpuinfo.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def installed_gpus() -> list[Gpu]:
    """NVIDIA's, as its driver lists them."""
    with suppress(TorchflopsError), nvml.opened():
        return [Gpu(int(card.label), card.name() or "") for card in nvml.cards()[0]]
    return []
