"""Facts about this process and its machine, for a trace's metadata."""

import platform
import re
import socket
from importlib.metadata import version

import torch
from msgspec.structs import replace

from torchflops.capture.sampler import used_gpus
from torchflops.host import cpu_name
from torchflops.launcher import Place
from torchflops.trace import Gpu, Metadata


def blas_name() -> str:
    config = torch.__config__.show()
    blas = re.search(r"BLAS_INFO=(\w+)", config)
    names = [{"mkl": "MKL", "open": "OpenBLAS"}.get(blas[1], blas[1]) if blas else "unknown"]
    names += ["oneDNN for some 16-bit and int8 products"] * torch.backends.mkldnn.is_available()
    return f"{', '.join(names)} ({torch.backends.cpu.get_cpu_capability()})"


def visible_gpus() -> list[Gpu]:
    properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
    return [
        Gpu(index, each.name, f"{each.major}.{each.minor}", each.multi_processor_count, each.total_memory)
        for index, each in enumerate(properties)
    ]


def with_machine(metadata: Metadata, source: str, place: Place) -> Metadata:
    gpus = used_gpus()
    own = {"torchflops": version("torchflops"), "torch": str(torch.__version__), "python": platform.python_version()}
    return replace(
        metadata,
        source=source,
        run_id=place.run_id,
        host=socket.gethostname(),
        rank=place.rank,
        world_size=place.world_size,
        versions=own | metadata.versions,
        cpu=cpu_name(),
        cpu_threads=torch.get_num_threads(),
        peak_allocated_bytes=max(map(torch.cuda.max_memory_allocated, gpus), default=None),
        peak_reserved_bytes=max(map(torch.cuda.max_memory_reserved, gpus), default=None),
    )
