"""Samples SM clock, power and throttle reasons through NVML, where there is one. It only reads."""

import threading
import time
from contextlib import suppress
from typing import Any

import pynvml
import torch

from torchflops.columns import Table
from torchflops.trace import events_from_records, to_attributes

_INTERVAL_S = 0.02
# Bits of nvmlClocksEventReasons. Idle and the application's own clock setting are not throttling.
_THROTTLES = {
    0x4: "power limit",
    0x8: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}


def used_gpus() -> list[int]:
    """Asks nothing of CUDA until the program has, since that would fix CUDA_VISIBLE_DEVICES."""
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)]


class Sampler:
    def __init__(self) -> None:
        self._samples: list[dict[str, Any]] = []
        self._handles: dict[int, Any] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="torchflops-sampler", daemon=True)
        if torch.version.cuda:
            self._thread.start()

    def stop(self) -> Table:
        self._stopping.set()
        if self._thread.ident:
            self._thread.join()
        return events_from_records(self._samples)

    def _run(self) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            try:
                self._sample()
                while not self._stopping.wait(_INTERVAL_S):
                    self._sample()
            finally:
                pynvml.nvmlShutdown()

    def _sample(self) -> None:
        # Looking for GPUs holds the GIL for a while, so once one is found it is done only now and then.
        for index in used_gpus() if not self._handles or len(self._samples) % 50 == 49 else ():
            # By UUID: NVML numbers the cards its own way, and ignores CUDA_VISIBLE_DEVICES.
            self._handles[index] = pynvml.nvmlDeviceGetHandleByUUID(
                f"GPU-{torch.cuda.get_device_properties(index).uuid}"
            )
        for index, handle in self._handles.items():
            now, reasons = time.time_ns(), pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
            reading = {
                "sm_clock_mhz": pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
                "power_w": _power_w(handle),
                "throttle": sorted({name for bit, name in _THROTTLES.items() if reasons & bit}),
            }
            event = {"category": "sample", "name": "nvml", "start_ns": now, "duration_ns": 0, "device": index}
            self._samples.append(event | {"attributes": to_attributes(reading)})


def _power_w(handle: Any) -> float | None:
    """The instant reading: nvmlDeviceGetPowerUsage averages over a second."""
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])
    return field.value.uiVal / 1000 if field.nvmlReturn == pynvml.NVML_SUCCESS else None
