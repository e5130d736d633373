"""What MFU is, for a trace's steps and a meter's alike."""

from collections.abc import Iterable
from dataclasses import dataclass

from torchflops.analysis.devices.hardware import Device
from torchflops.errors import TorchflopsError
from torchflops.names import PRECISIONS, check_precision

MAX_UNCOUNTED_SHARE = 0.01
BOUND_ABOVE_PEAK = "its FLOPs are only known to lie below a bound that is above the peak"


@dataclass(frozen=True)
class ReferencePeak:
    """A precision whose dense peak is the reference, or a number of TFLOP/s for each device."""

    precision: str | None = None
    tflops: float | None = None

    @staticmethod
    def of(choice: str | float | None) -> "ReferencePeak":
        if choice is None:
            return ReferencePeak()
        try:
            if 0 < (tflops := float(choice)) < float("inf"):
                return ReferencePeak(tflops=tflops)
        except ValueError:
            if str(choice).strip().lower() in PRECISIONS:
                return ReferencePeak(check_precision(str(choice)))
        raise TorchflopsError(
            f"--mfu-peak takes a positive number of TFLOP/s or one of {', '.join(PRECISIONS)}, not {choice!r}"
        )

    def on(self, device: Device) -> float | None:
        if self.tflops or not (hardware := device.hardware):
            return self.tflops
        if self.precision:
            return hardware.best_peak(self.precision)
        return hardware.peak("tensor_core", "bf16") or hardware.peak("tensor_core", "fp16")

    def of_all(self, devices: Iterable[Device]) -> float | None:
        peaks = list(map(self.on, devices))
        return sum(filter(None, peaks)) if all(peaks) else None

    @property
    def if_unknown(self) -> str:
        return f"no {self} peak is known; give --mfu-peak or --hardware"

    def __str__(self) -> str:
        return "given" if self.tflops else f"dense {self.precision or '16-bit tensor'}"


def percent_of_peak(flops: float, time_ns: float, peak_tflops: float) -> float:
    return 100 * flops / (peak_tflops * 1e3 * time_ns)


def too_much_uncounted(share: float) -> str | None:
    """`share` is of the time."""
    return f"{share:.0%} of the step's work has no FLOP count" if share > MAX_UNCOUNTED_SHARE else None
