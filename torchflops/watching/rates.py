"""From the pipes' activity to rates: activity x peak x sampled clock / the clock that the peak assumes."""

from collections.abc import Iterator

from torchflops.analysis.devices.hardware import Hardware

TENSOR_ERROR = "on an H200's GEMMs it reads 10 to 12% too high"


def with_rates(activity: dict[str, float], clock_mhz: float | None, hardware: Hardware | None) -> dict[str, float]:
    """NVML counts fp64 tensor work as tensor work. Here it moves to fp64, since its precision is known."""

    def rate(name: str, unit: str, precision: str) -> float | None:
        peak = hardware and _tflops_per_mhz(hardware, unit, precision)
        return activity[name] / 100 * peak * clock_mhz if peak and clock_mhz and name in activity else None

    found: dict[str, float | None] = {**activity, "fp32_tflops": rate("fp32_pct", "cuda_core", "fp32")}
    fp64_tensor = activity.get("fp64_tensor_pct")
    if fp64_tensor is None or "fp64_pct" not in activity:
        found["fp64_pct"] = None
    else:
        found["fp64_pct"] = min(activity["fp64_pct"] + fp64_tensor, 100.0)
        plain, tensor = rate("fp64_pct", "cuda_core", "fp64"), rate("fp64_tensor_pct", "tensor_core", "fp64")
        found["fp64_tflops"] = None if plain is None or tensor is None else plain + tensor
    if "tensor_pct" in activity:
        found["tensor_pct"] = tensor = max(activity["tensor_pct"] - (fp64_tensor or 0), 0.0)
        if hardware and hardware.tensor_clock_mhz and clock_mhz:
            found["tensor_peak_pct"] = tensor * clock_mhz / hardware.tensor_clock_mhz
    if hardware and hardware.bandwidth_gbs and "bandwidth_pct" in activity:
        found["gbs"] = activity["bandwidth_pct"] / 100 * hardware.bandwidth_gbs
    return {name: value for name, value in found.items() if value is not None}


def missing_rates(hardware: Hardware | None) -> Iterator[str]:
    """Why some activity gives no rate."""
    if not (hardware and _tflops_per_mhz(hardware, "cuda_core", "fp32")):
        yield "its peaks or their clocks are not known, so activity gives no FLOP/s; --hardware FILE supplies them"
    elif not _tflops_per_mhz(hardware, "tensor_core", "fp64"):
        yield "its fp64 pipes are cut down or their peaks are not known, so their activity gives no FLOP/s"


def _tflops_per_mhz(hardware: Hardware, unit: str, precision: str) -> float | None:
    peak, clock_mhz = hardware.peak(unit, precision), hardware.rated_clock_mhz(unit, precision)
    # Where fp64 is cut down, as on an H800, nothing says whether 100% means the whole pipe or what is left of it.
    is_cut_down = precision == "fp64" and 4 * (peak or 0) < (hardware.peak("cuda_core", "fp32") or 0)
    return peak / clock_mhz if peak and clock_mhz and not is_cut_down else None
