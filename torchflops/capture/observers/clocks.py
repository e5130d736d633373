"""Samples SM clock, power and throttle reasons through NVML, where there is one. It only reads."""

import time
from typing import Any

import torch

from torchflops.capture.background import start_hidden
from torchflops.capture.machine import used_gpus
from torchflops.capture.observers.observer import Observer

LOSS = "The GPU's clock and power were not sampled to the end"
_INTERVAL_S = 0.02
# Bits of nvmlClocksEventReasons. Idle and the application's own clock setting are not throttling.
_THROTTLES = {
    0x4: "power limit",
    0x8: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}


def watch_clocks(observer: Observer, samples: list[dict[str, Any]]) -> None:
    """Adds to `samples` until the observer is detached."""
    if not (torch.version.cuda and torch.cuda.is_available()):
        return
    import pynvml

    def sample_until_detached() -> None:
        handles: dict[int, Any] = {}
        pynvml.nvmlInit()
        while observer.active:
            # Looking for GPUs holds the GIL for a while, so once one is found it is done only now and then.
            for index in used_gpus() if not handles or len(samples) % 50 == 49 else ():
                # By UUID: NVML numbers the cards its own way, and ignores CUDA_VISIBLE_DEVICES.
                handles[index] = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
            for index, handle in handles.items():
                samples.append({"start_ns": time.time_ns(), "device": index, "reading": _reading(pynvml, handle)})
            time.sleep(_INTERVAL_S)
        pynvml.nvmlShutdown()

    start_hidden(observer.guarded(sample_until_detached))


def _reading(nvml: Any, handle: Any) -> dict[str, Any]:
    reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
    # The instant reading: nvmlDeviceGetPowerUsage averages over a second.
    (power,) = nvml.nvmlDeviceGetFieldValues(handle, [nvml.NVML_FI_DEV_POWER_INSTANT])
    return {
        "sm_clock_mhz": nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM),
        "power_w": power.value.uiVal / 1000 if power.nvmlReturn == nvml.NVML_SUCCESS else None,
        "throttle": sorted({name for bit, name in _THROTTLES.items() if reasons & bit}),
    }
