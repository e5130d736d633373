"""Finds NVIDIA's profilers, which are often installed off the PATH."""

import glob
import os
import shutil

from torchflops.errors import TorchflopsError

_TOOLS = {"ncu": ("Nsight Compute", "nsight-compute"), "nsys": ("Nsight Systems", "nsight-systems")}


def find_tool(name: str, purpose: str) -> str:
    """Nsight Compute brings an nsys of its own."""
    cuda, ncu = os.environ.get("CUDA_HOME", "/usr/local/cuda"), shutil.which("ncu")
    roots = ["/opt/nvidia", cuda, *([os.path.dirname(os.path.dirname(ncu))] if ncu else [])]
    inside = ("bin", "", "*", "*/bin", "host/target-linux-*", "*/host/target-linux-*")
    patterns = (f"{glob.escape(root)}/nsight-*/{each}" for root in roots for each in inside)
    folders = [f"{cuda}/bin", *(folder for each in patterns for folder in sorted(glob.glob(each), reverse=True))]
    if found := shutil.which(name) or shutil.which(name, path=os.pathsep.join(folders)):
        return found
    title, page = _TOOLS[name]
    raise TorchflopsError(
        f"{purpose} needs {title}, and `{name}` is not on PATH. Install it with the CUDA toolkit, from "
        f"developer.nvidia.com/{page}, or with `conda install -c conda-forge nsight-compute`."
    )
