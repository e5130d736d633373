"""The GPUs that torch sees. Asking starts CUDA."""

import torch

from torchflops.trace.metadata import Gpu


def visible_gpus() -> list[Gpu]:
    properties = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
    return [
        Gpu(index, each.name, f"{each.major}.{each.minor}", each.multi_processor_count, each.total_memory)
        for index, each in enumerate(properties)
    ]
