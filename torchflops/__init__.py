"""The FLOP/s that PyTorch work really achieves, by precision and unit, against the hardware's peak."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchflops.analysis.formulas.declared import register_formula
    from torchflops.api import MeterReport, Report, analyze, compare
    from torchflops.benchmark.run import bench
    from torchflops.capture.profiles import trace_handler
    from torchflops.capture.recording import Recording, record
    from torchflops.capture.regions import region
    from torchflops.derived import Comparison, Projection
    from torchflops.errors import TorchflopsError, TorchflopsWarning, WrongResultError
    from torchflops.metering.lightning import LightningMeter as LightningMeter
    from torchflops.metering.meter import Meter
    from torchflops.metering.trainer import TrainerMeter as TrainerMeter

# Without the two callbacks, which need libraries that are optional.
__all__ = [
    "Comparison",
    "Meter",
    "MeterReport",
    "Projection",
    "Recording",
    "Report",
    "TorchflopsError",
    "TorchflopsWarning",
    "WrongResultError",
    "analyze",
    "bench",
    "compare",
    "record",
    "region",
    "register_formula",
    "trace_handler",
]

# Imported on first use: a recorded script must be able to set up its environment before NumPy or torch load.
_HOMES = {
    "analysis.formulas.declared": ("register_formula",),
    "api": ("MeterReport", "Report", "analyze", "compare"),
    "benchmark.run": ("bench",),
    "capture.profiles": ("trace_handler",),
    "capture.recording": ("Recording", "record"),
    "capture.regions": ("region",),
    "derived": ("Comparison", "Projection"),
    "errors": ("TorchflopsError", "TorchflopsWarning", "WrongResultError"),
    "metering.lightning": ("LightningMeter",),
    "metering.meter": ("Meter",),
    "metering.trainer": ("TrainerMeter",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
