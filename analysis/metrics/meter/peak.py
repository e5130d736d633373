"""The peak that a user chooses in place of the one in a meter's file."""

from torchflops.analysis.devices.hardware import Device, Hardware
from torchflops.analysis.metrics.mfu import ReferencePeak
from torchflops.errors import TorchflopsError


def chosen_peak(hardware: Hardware | None, reference: ReferencePeak) -> float | None:
    """One rank's TFLOP/s, or None if the user chose nothing."""
    if peak := reference.on(Device("", True, hardware)):
        return peak
    if hardware:
        raise TorchflopsError(f"{hardware.model} has no {reference} peak; choose another with --mfu-peak")
    if reference.precision:
        raise TorchflopsError(f"a meter's file names no device, so --mfu-peak {reference.precision} needs --hardware")
    return None
