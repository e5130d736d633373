"""Reads NVIDIA GPUs through NVML. A call that fails gives None and is told once, and the others go on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import pynvml
from pynvml import NVMLError

from torchflops.errors import TorchflopsError

T = TypeVar("T")
# Bits of nvmlClocksEventReasons. Idle and the application's own clock setting are not throttling.
_THROTTLES = {
    0x4: "power limit",
    0x8: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}


class Device:
    """A GPU, or a MIG slice of one. A slice has memory and processes of its own, and its card's clock and power."""

    def __init__(self, handle: Any, label: str, card: Any = None) -> None:
        self.handle, self.label, self.is_slice = handle, label, card is not None
        self.card = card if self.is_slice else handle
        self.failures: dict[str, str] = {}
        """What could not be read at some time, with NVML's first reason."""

    def ask(self, what: str, *ways: Callable[[], T]) -> T | None:
        """The answer of the first way that works."""
        for way in ways:
            try:
                return way()
            except NVMLError as error:
                reason = str(error)
        self.failures.setdefault(what, reason)
        return None

    def name(self) -> str | None:
        return self.ask("name", lambda: pynvml.nvmlDeviceGetName(self.handle))

    def uuid(self) -> str | None:
        return self.ask("UUID", lambda: pynvml.nvmlDeviceGetUUID(self.handle))

    def sm_clock_mhz(self) -> int | None:
        return self.ask("clock", lambda: pynvml.nvmlDeviceGetClockInfo(self.card, pynvml.NVML_CLOCK_SM))

    def throttle(self) -> list[str] | None:
        reasons = self.ask(
            "throttle reasons",
            lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(self.card),
            lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self.card),  # its name before driver 535
        )
        return None if reasons is None else sorted({name for bit, name in _THROTTLES.items() if reasons & bit})

    def power_w(self, or_averaged: bool = False) -> float | None:
        """The instant reading. Old drivers have only one that may be a second's average."""

        def instant() -> float:
            (field,) = pynvml.nvmlDeviceGetFieldValues(self.card, [pynvml.NVML_FI_DEV_POWER_INSTANT])
            return checked(field).value.uiVal / 1000

        return self.ask("power", instant, *[lambda: pynvml.nvmlDeviceGetPowerUsage(self.card) / 1000] * or_averaged)

    def energy_j(self) -> float | None:
        """Since the driver was loaded."""
        return self.ask("energy counter", lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(self.card) / 1000)

    def memory_bytes(self) -> int | None:
        """In use. The call's first version would add what the driver reserves."""
        return self.ask("memory use", lambda: pynvml.nvmlDeviceGetMemoryInfo(self.handle, pynvml.nvmlMemory_v2).used)

    def utilisation_pct(self) -> tuple[int, int] | None:
        """The shares of the time in which a kernel ran, and in which memory was read or written."""
        rates = self.ask("utilisation", lambda: pynvml.nvmlDeviceGetUtilizationRates(self.handle))
        return rates and (rates.gpu, rates.memory)

    def process_ids(self) -> list[int] | None:
        """In a container they may be the host's ids, or be left out."""
        return self.ask(
            "processes", lambda: [each.pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses_v3(self.handle)]
        )

    def slices(self) -> list["Device"]:
        """Empty unless MIG is on."""
        handles = []
        with suppress(NVMLError):
            if pynvml.nvmlDeviceGetMigMode(self.card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(self.card)):
                    with suppress(NVMLError):  # an empty place, or a slice that is not ours to see
                        handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self.card, index))
        return [Device(each, f"{self.label}:{index}", self.card) for index, each in enumerate(handles)]

    def losses(self, since: int = 0) -> list[str]:
        """The failures after the first `since`, in one sentence for each reason."""
        by_reason: dict[str, list[str]] = {}
        for what, reason in list(self.failures.items())[since:]:
            by_reason.setdefault(reason, []).append(what)
        return [f"NVML failed to give its {', '.join(whats)} ({reason})" for reason, whats in by_reason.items()]


def checked(answer: Any) -> Any:
    """Fields and metrics each carry a status of their own."""
    if answer.nvmlReturn != pynvml.NVML_SUCCESS:
        raise NVMLError(answer.nvmlReturn)
    return answer


@contextmanager
def opened() -> Iterator[None]:
    try:
        pynvml.nvmlInit()
    except NVMLError as error:
        raise TorchflopsError(f"cannot start NVML, which comes with NVIDIA's driver: {error}") from error
    try:
        yield
    finally:
        with suppress(NVMLError):
            pynvml.nvmlShutdown()


def cards() -> tuple[list[Device], list[str]]:
    """Numbered as nvidia-smi does, and a note for each that cannot be opened."""
    found, notes = [], []
    try:
        count = pynvml.nvmlDeviceGetCount()
    except NVMLError as error:
        return [], [f"NVML cannot count the GPUs ({error})"]
    for index in range(count):
        try:
            found.append(Device(pynvml.nvmlDeviceGetHandleByIndex(index), str(index)))
        except NVMLError as error:
            notes.append(f"NVML cannot open GPU {index} ({error})")
    return found, notes


def by_uuid(uuid: str, label: str) -> Device | None:
    """CUDA gives a UUID without the prefix that tells a card from a slice."""
    with suppress(NVMLError):
        return Device(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"), label)
    with suppress(NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        return Device(handle, label, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle))
    return None
