import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import run, script

pytestmark = pytest.mark.gpu
GEMMS = """
    import json, torch
    flops = {}
    for name, dtype, calls in ("fp32", torch.float32, 120), ("fp64", torch.float64, 180), ("bf16", torch.bfloat16, 300):
        a = torch.randn(8192, 8192, device="cuda", dtype=dtype)
        for _ in range(calls):
            a @ a
        flops[name] = calls * 2 * 8192**3
    torch.cuda.synchronize()
    print(json.dumps(flops))
"""
HOLDS_THE_GPU = "import torch; kept = torch.ones(2**28, device='cuda'); print(flush=True); input()"


def watched(*command):
    done = run("watch", "-o", "summary.json", "--", *command)
    summary = json.loads(Path("summary.json").read_text())
    print(summary)
    uuid = str(torch.cuda.get_device_properties(0).uuid)
    return done, summary, next(gpu for gpu in summary["gpus"] if gpu["uuid"].endswith(uuid))


def test_gemms_are_counted_from_outside():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    done, summary, gpu = watched(sys.executable, script(GEMMS))
    flops = json.loads(done.stdout)
    assert gpu["fp32_flops"] == pytest.approx(flops["fp32"], rel=0.03)
    assert gpu["fp64_flops"] == pytest.approx(flops["fp64"], rel=0.03)
    assert 0 < gpu["active_seconds"] < summary["seconds"] and gpu["while_active"]["tensor_peak_pct"] > 5
    assert 30 < gpu["energy_j"] / summary["seconds"] < 1000 and gpu["peak_memory_bytes"] > 2 * 8 * 8192**2
    assert gpu["while_active"]["gbs"] > 10 and not any("failed" in note for note in summary["notes"])


def test_a_process_that_shares_the_gpu_is_told():
    with subprocess.Popen(
        [sys.executable, "-c", HOLDS_THE_GPU], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        done, _, gpu = watched("sleep", "0.5")
        other.communicate(b"\n")
    assert gpu["shared"] and "shared with" in done.stderr and gpu["peak_memory_bytes"] > 2**30
