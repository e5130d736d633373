"""On a GPU: `record`'s MFU for the example scripts, beside one from the model's dimensions and a plain timed loop."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import torchflops

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
sys.path.insert(0, str(EXAMPLES))
import generate  # noqa: E402
import train  # noqa: E402

SKIP, STEPS = 30, 4


def model_flops(args, generating):
    weights = args.layers * 12 * args.width**2 + args.width * args.vocabulary
    if generating:
        keys = args.length + SKIP + STEPS / 2
        return args.batch * (2 * weights + 4 * args.layers * args.width * keys)
    pairs = args.length * (args.length + 1) // 2
    return 3 * args.batch * (2 * weights * args.length + 4 * args.layers * args.width * pairs)


def seconds_per_step(program, precision):
    step = (generate.generation_step if program == "generate" else train.training_step)(
        train.options(["--precision", precision])
    )
    for _ in range(SKIP // 3):
        step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(SKIP - SKIP // 3):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / (SKIP - SKIP // 3)


def output_of(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout


if sys.argv[1:]:
    print(seconds_per_step(*sys.argv[1:]))
    sys.exit()

for program, precision in (("train", "bf16"), ("train", "fp32"), ("generate", "bf16")):
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "torchflops", "record", "--quiet", "--skip", SKIP, "--steps", STEPS, "-o", folder]
        output_of(*command, EXAMPLES / f"{program}.py", "--precision", precision, "--steps", SKIP + STEPS + 1)
        report = torchflops.analyze(folder)
        steps, adds_up = report.summary["steps"], report.by("module").flops.sum() == report.summary["totals"]["flops"]
    seconds = float(output_of(__file__, program, precision))
    separate = 100 * model_flops(train.options([]), program == "generate") / seconds / (steps["mfu_peak_tflops"] * 1e12)
    print(
        f"{program} {precision}: MFU {steps['mfu_pct']:.4g}%, separately {separate:.4g}% "
        f"({100 * (steps['mfu_pct'] / separate - 1):+.1f}%); profiler overhead {steps['overhead_pct']}; modules "
        f"add up: {adds_up}"
    )
