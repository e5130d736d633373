"""How busy a GPU's pipes were between two readings, from NVML's GPM. It needs no privileges and no profiler."""

from contextlib import suppress
from functools import partial
from typing import Any

import pynvml
from pynvml import NVMLError

from torchflops.nvml import Device, checked

SHORTEST_S = 0.11
"""The counters behind GPM change every 100 ms, and readings that lie closer give nonsense."""

# Ids of nvmlGpmMetricId_t. fp64 tensor work is DFMA (6), and new drivers also have DMMA (8).
_METRICS = {
    "active_pct": ("active time", [1]),
    "tensor_pct": ("tensor activity", [5]),
    "fp64_tensor_pct": ("fp64 tensor activity", [6, 8]),
    "bandwidth_pct": ("memory bandwidth", [10]),
    "fp64_pct": ("fp64 activity", [11]),
    "fp32_pct": ("fp32 activity", [12]),
}
_HIGHEST_CREDIBLE_PCT = 105


class Pipes:
    def __init__(self, device: Device) -> None:
        self._device, self._has_earlier = device, False
        self._samples: list[Any] = device.ask("pipe activity", self._allocate) or []
        self.is_absent = not self._samples and "pipe activity" not in device.failures

    def read(self) -> dict[str, float]:
        """Percentages of the time since the last call. What is not known is left out."""
        if not self._samples:
            return {}
        self._samples.reverse()
        had_earlier, self._has_earlier = self._has_earlier, bool(self._device.ask("pipe activity", self._sample))
        if not (had_earlier and self._has_earlier):
            return {}
        found = {name: self._device.ask(what, partial(self._highest, ids)) for name, (what, ids) in _METRICS.items()}
        return {name: value for name, value in found.items() if value is not None}

    def _allocate(self) -> list[Any]:
        with suppress(pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_NotSupported):
            if pynvml.nvmlGpmQueryDeviceSupport(self._device.card).isSupportedDevice:
                return [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
        return []

    def _sample(self) -> bool:
        device, into = self._device, self._samples[1]
        if device.is_slice:
            pynvml.nvmlGpmMigSampleGet(device.card, pynvml.nvmlDeviceGetGpuInstanceId(device.handle), into)
        else:
            pynvml.nvmlGpmSampleGet(device.card, into)
        return True

    def _highest(self, ids: list[int]) -> float:
        values, errors = [], []
        for each in ids:
            try:
                values.append(self.metric(each))
            except NVMLError as error:
                errors.append(error)
        if not values:
            raise errors[0]
        if not all(0 <= value <= _HIGHEST_CREDIBLE_PCT for value in values):  # NaN fails this too
            raise NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        return min(max(values), 100.0)

    def metric(self, number: int) -> float:
        """One at a time, so that an id which the driver does not know spoils no other."""
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
        request.sample1, request.sample2 = self._samples
        request.metrics[0].metricId = number
        pynvml.nvmlGpmMetricsGet(request)
        return checked(request.metrics[0]).value
