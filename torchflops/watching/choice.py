"""Which GPUs are watched."""

import os
from itertools import takewhile

from torchflops import nvml
from torchflops.errors import TorchflopsError


def choose_devices(asked: str | None) -> tuple[list[nvml.Device], list[str]]:
    """Those that `--gpu` or else CUDA_VISIBLE_DEVICES names, with notes. A card under MIG stands for its slices."""
    cards, notes = nvml.cards()
    if not cards:
        raise TorchflopsError("; ".join(["there is no NVIDIA GPU to watch", *notes]))
    members = {card: card.slices() or [card] for card in cards}
    devices = [device for each in members.values() for device in each]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")

    def named(word: str) -> list[nvml.Device]:
        return [each for card in cards for each in members[card] if _answers(card, word) or _answers(each, word)]

    if asked is not None:
        words = _words(asked)
        if unknown := [word for word in words if not named(word)]:
            labels = ", ".join(each.label for each in devices)
            raise TorchflopsError("; ".join([f"--gpu {unknown[0]!r} names no GPU; there are {labels}", *notes]))
    elif visible is None:
        return devices, notes
    elif not (words := list(takewhile(named, _words(visible)))):  # CUDA too stops at a word that it does not know
        raise TorchflopsError(f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU to watch; name one with --gpu")
    elif any(map(str.isdecimal, words)) and not _numbered_alike(cards):
        return devices, [
            *notes,
            "All GPUs are shown, since CUDA may number unlike GPUs in another order than NVML. "
            "Use --gpu, or set CUDA_DEVICE_ORDER=PCI_BUS_ID",
        ]
    chosen = {device for word in words for device in named(word)}
    return [each for each in devices if each in chosen], []


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _answers(device: nvml.Device, word: str) -> bool:
    return word == device.label or (word.startswith(("GPU-", "MIG-")) and (device.uuid() or "").startswith(word))


def _numbered_alike(cards: list[nvml.Device]) -> bool:
    """NVML goes by the bus, and CUDA puts the fastest first."""
    return os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({card.name() for card in cards}) == 1
