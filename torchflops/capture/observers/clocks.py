"""Samples SM clock, power and throttle reasons through NVML, where there is one. It only reads."""

import time
from itertools import count
from typing import Any

import torch

from torchflops.capture.background import start_hidden
from torchflops.capture.machine import used_gpus
from torchflops.capture.observers.observer import Observer

LOSS = "The GPU's clock and power were not sampled to the end"
_INTERVAL_S = 0.02


def watch_clocks(observer: Observer, samples: list[dict[str, Any]]) -> None:
    """Adds to `samples` until the observer is detached."""
    if not (torch.version.cuda and torch.cuda.is_available()):
        return
    from torchflops import nvml

    devices: dict[int, nvml.Device | None] = {}

    def note(index: int, loss: str) -> None:
        observer.note(f"GPU {index}: {loss}.")

    def find_gpus() -> None:
        for index in set(used_gpus()) - devices.keys():
            # By UUID: NVML numbers the cards its own way, and ignores CUDA_VISIBLE_DEVICES.
            devices[index] = nvml.by_uuid(str(torch.cuda.get_device_properties(index).uuid), str(index))
            if not devices[index]:
                note(index, "NVML cannot find it, so its clock and power were not sampled")

    def sample(index: int, device: nvml.Device) -> None:
        start_ns, failures = time.time_ns(), len(device.failures)
        reading = {"sm_clock_mhz": device.sm_clock_mhz(), "power_w": device.power_w(), "throttle": device.throttle()}
        if known := {name: value for name, value in reading.items() if value is not None}:
            samples.append({"start_ns": start_ns, "device": index, "reading": known})
        for loss in device.losses(since=failures):
            note(index, loss)

    def sample_until_detached() -> None:
        with nvml.opened():
            for turn in count():
                if not observer.active:
                    break
                # Looking for GPUs holds the GIL for a while, so once one is found it is done only now and then.
                if not devices or turn % 50 == 0:
                    find_gpus()
                for index, device in devices.items():
                    if device:
                        sample(index, device)
                time.sleep(_INTERVAL_S)

    start_hidden(observer.guarded(sample_until_detached))
