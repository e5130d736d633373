"""The table that `torchflops devices` prints."""

from torchflops.analysis.hardware import identify, known_hardware
from torchflops.analysis.render.layout import Block, Data, Line, grid
from torchflops.trace import Gpu

_SHOWN = {
    **{f"cuda_core_{each}_tflops": each for each in ("fp64", "fp32")},
    **{
        f"tensor_core_{each}_tflops": f"{each}*"
        for each in ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp4", "int8")
    },
}


def device_rows(installed: list[Gpu]) -> list[Data]:
    present = [identify(gpu) for gpu in installed]
    pairs = sorted({pair for each in known_hardware() for pair in each.tflops})
    return [
        {"model": each.model, "in_this_machine": present.count(each), "device_names": ";".join(each.device_names)}
        | {"sm_count": each.sm_count, "memory_gb": each.memory_gb, "bandwidth_gbs": each.bandwidth_gbs}
        | {f"{unit}_{precision}_tflops": each.tflops.get((unit, precision)) for unit, precision in pairs}
        | {"sources": each.sources}
        for each in known_hardware()
    ]


def device_blocks(installed: list[Gpu], cpu: str) -> list[Block]:
    def described(gpu: Gpu) -> str:
        return f"{gpu.name}: " + (f"the peaks of {known.model}" if (known := identify(gpu)) else "no peaks known")

    return [
        Line("Dense peaks in TFLOP/s; * on tensor cores; - absent or unknown", style="heading"),
        grid(
            device_rows(installed),
            f"model sm_count bandwidth_gbs {' '.join(_SHOWN)}",
            sm_count="SMs",
            bandwidth_gbs="GB/s",
            **_SHOWN,
        ),
        Line("This machine", style="heading"),
        *(Line(described(gpu), f"GPU {gpu.index}") for gpu in installed),
        *([] if installed else [Line("none that NVIDIA's driver lists", "GPU")]),
        Line(f"{cpu}: `torchflops bench --device cpu --ceilings cpu.toml` measures its peaks", "CPU"),
    ]
