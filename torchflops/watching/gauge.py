"""Follows one GPU."""

import time
from collections.abc import Iterator

from torchflops.analysis.devices.hardware import Hardware, identify
from torchflops.nvml import Device
from torchflops.trace.metadata import Gpu
from torchflops.watching.pipes import Pipes
from torchflops.watching.rates import missing_rates, with_rates
from torchflops.watching.sharing import Users
from torchflops.watching.tally import Sample, Tally


class Gauge:
    def __init__(self, device: Device, chosen: Hardware | None, has_command: bool) -> None:
        self.device, self.name, self.uuid = device, device.name(), device.uuid()
        self.hardware = None if device.is_slice else chosen or identify(Gpu(0, self.name or ""))
        self.users, self.run, self.recent = Users(device, has_command), Tally(), Tally()
        self.energy_j: float | None = None
        self._pipes = Pipes(device)

    def start(self) -> None:
        self._first_energy_j, self._clocks_mhz = self.device.energy_j(), [self.device.sm_clock_mhz()]
        self._pipes.read()
        self._read_at = time.monotonic()

    def read_clock(self) -> None:
        """The activity is a mean, and the clock of a card at its power limit swings by a tenth."""
        self._clocks_mhz.append(self.device.sm_clock_mhz())

    def sample(self) -> None:
        """Of the time since the last."""
        device, activity, now = self.device, self._pipes.read(), time.monotonic()
        self.read_clock()
        clocks = list(filter(None, self._clocks_mhz))
        clock_mhz = sum(clocks) / len(clocks) if clocks else None
        work = with_rates(activity, clock_mhz, self.hardware)
        if "active_pct" not in work and (coarse := device.utilisation_pct()):
            work["active_pct"] = coarse[0]
            if self._pipes.is_absent:
                work["memory_active_pct"] = coarse[1]
        state = {"sm_clock_mhz": clock_mhz, "power_w": device.power_w(or_averaged=True)}
        known = {name: value for name, value in state.items() if value is not None}
        sample = Sample(now - self._read_at, work, known, device.memory_bytes(), device.throttle())
        self._read_at, self._clocks_mhz = now, self._clocks_mhz[-1:]
        self.run.add(sample)
        self.recent.add(sample)
        self.users.look()

    def finish(self) -> None:
        """The energy comes from the GPU's counter, or else from the sampled power."""
        first, last, power_w = self._first_energy_j, self.device.energy_j(), self.run.whole().get("power_w")
        if first is not None and last is not None and last > first:
            self.energy_j = last - first
        elif power_w:
            self.energy_j = power_w * self.run.seconds

    def notes(self) -> Iterator[str]:
        if self._pipes.is_absent:
            yield (
                "NVML has no tensor, fp32 or fp64 activity and no bandwidth for it, and so no FLOP/s. They need a "
                "data-centre GPU from Hopper on; `torchflops record` and `torchflops count` do not"
            )
        elif not self.device.is_slice:
            yield from missing_rates(self.hardware)
        if self.device.is_slice:
            yield "it is a MIG slice: clock, power and energy are the whole card's, and no peaks give FLOP/s"
        yield from self.device.losses()
