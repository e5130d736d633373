"""Whether a GPU's figures hold other work than the command's. NVML's activity is always the whole GPU's."""

import os
from collections import Counter
from contextlib import suppress

import psutil

from torchflops.analysis.reports.formatting import size
from torchflops.errors import plural
from torchflops.nvml import Device

_MORE_THAN_IDLE_BYTES = 256 * 2**20


class Users:
    """The processes of one GPU. Make it before the command starts."""

    def __init__(self, device: Device, has_command: bool) -> None:
        self._device, self._has_command = device, has_command
        self._earlier, self._earlier_bytes = device.process_ids() or [], device.memory_bytes() or 0
        self._names = {pid: _named(pid) for pid in self._earlier}
        self._sightings = Counter[int]()
        self.own: set[int] = set()
        self.most_at_once: int | None = None

    def look(self) -> None:
        if (pids := self._device.process_ids()) is None:
            return
        self.most_at_once = max(self.most_at_once or 0, len(pids))
        for pid in set(pids) - self.own:
            if pid not in self._names and _descends_from_us(pid):
                self.own.add(pid)
            else:
                self._names[pid] = self._names.get(pid) or _named(pid)
                self._sightings[pid] += 1

    def verdict(self, ids_are_ours: bool, was_active: bool) -> tuple[bool | None, str | None]:
        """Whether it was shared, and a note. In a container NVML's ids may not be those that we see."""
        together, most = "; the figures are those of all its work", self.most_at_once
        if not self._has_command:
            if most and most > 1:
                return True, f"up to {most} processes used it at once{together}"
            return (None if most is None or (was_active and not most) else False), None
        # One that was seen only once may be the command's, and have ended before we looked for its parent.
        if others := [
            pid for pid, seen in self._sightings.items() if pid in self._earlier or (ids_are_ours and seen > 1)
        ]:
            names = ", ".join([self._names[pid] for pid in others[:3]] + ["..."] * (len(others) > 3))
            return True, f"shared with {plural(len(others), 'other process', 'other processes')}: {names}{together}"
        if not self._earlier and self._earlier_bytes > _MORE_THAN_IDLE_BYTES:
            return True, f"shared with something that held {size(self._earlier_bytes)} before the command{together}"
        if most is None or self.own or not (was_active or most):
            return (None if most is None else False), None
        cause = "could not be traced to the command, as happens in containers"
        if most > 1:
            return None, f"may be shared: up to {most} processes used it at once, and they {cause}{together}"
        return None, f"whether it was shared is not known: its work {cause}"


def _descends_from_us(pid: int) -> bool:
    with suppress(psutil.Error):
        return any(parent.pid == os.getpid() for parent in psutil.Process(pid).parents())
    return False


def _named(pid: int) -> str:
    with suppress(psutil.Error):
        return f"{pid} ({psutil.Process(pid).name()})"
    return str(pid)
