"""The real pynvml, with its constants, structures and errors, but with made-up GPUs behind its calls.

$GPUS is a JSON list with, for each GPU, what differs from `H200`. A GPU works during the time that the file
work.json gives, and `fails` maps a call to its error and the seconds between which it fails.
"""

import json
import os
import sys
import time
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import SimpleNamespace

_spec = PathFinder.find_spec("pynvml", [each for each in sys.path if Path(each) != Path(__file__).parent])
real = sys.modules["pynvml"] = module_from_spec(_spec)
_spec.loader.exec_module(real)

H200 = {
    "name": "NVIDIA H200",
    "gpm": True,
    "activity": {"12": 75},
    "always": False,
    "clock": 1980,
    "reasons": 0,
    "slices": 0,
    "others": [],
    "pid_shift": 0,
    "held": 0,
    "fails": {},
}
GPUS = [
    SimpleNamespace(**H200 | each, uuid=f"GPU-{index}abc", card=None)
    for index, each in enumerate(json.loads(os.environ["GPUS"]))
]
START = time.time()


def error(name):
    return real.NVMLError(getattr(real, f"NVML_ERROR_{name}"))


def call(function):
    name = function.__name__
    assert hasattr(real, name), name

    def checked(*arguments):
        gpu = arguments[0] if arguments and isinstance(arguments[0], SimpleNamespace) else None
        fails = (gpu or (GPUS[0] if GPUS else SimpleNamespace(**H200))).fails
        if failure := fails.get(name) or (gpu and fails.get("*")):
            reason, first, last = (*failure, *(0, 1e9)[len(failure) - 1 :])
            if first <= time.time() - START < last:
                raise error(reason)
        if (
            gpu
            and gpu.card
            and not any(word in name for word in ("Name", "UUID", "Memory", "Process", "Instance", "Mig"))
        ):
            raise error("INVALID_ARGUMENT")
        return function(*arguments)

    setattr(real, name, checked)


def work(gpu):
    if gpu.always:
        return {"from": START, "to": 1e12, "pids": []}
    return json.loads(Path("work.json").read_text()) if Path("work.json").exists() else {"from": 0, "to": 0}


def is_working(gpu):
    return work(gpu)["from"] <= time.time() < work(gpu)["to"]


def slice_of(gpu, index):
    own = {"name": f"{gpu.name} MIG 1g.18gb", "uuid": f"MIG-{index}def", "card": gpu}
    return SimpleNamespace(**vars(gpu) | own)


@call
def nvmlInit():
    global START
    START = time.time()


@call
def nvmlShutdown():
    pass


@call
def nvmlDeviceGetCount():
    return len(GPUS)


@call
def nvmlDeviceGetHandleByIndex(index):
    return GPUS[index]


@call
def nvmlDeviceGetHandleByUUID(uuid):
    for gpu in [*GPUS, *(slice_of(card, index) for card in GPUS for index in range(card.slices))]:
        if gpu.uuid == uuid:
            return gpu
    raise error("NOT_FOUND")


@call
def nvmlDeviceGetName(gpu):
    return gpu.name


@call
def nvmlDeviceGetUUID(gpu):
    return gpu.uuid


@call
def nvmlDeviceGetMigMode(gpu):
    return [int(gpu.slices > 0)] * 2


@call
def nvmlDeviceGetMaxMigDeviceCount(gpu):
    return 7


@call
def nvmlDeviceGetMigDeviceHandleByIndex(gpu, index):
    if index >= gpu.slices:
        raise error("NOT_FOUND")
    return slice_of(gpu, index)


@call
def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(gpu):
    return gpu.card


@call
def nvmlDeviceGetGpuInstanceId(gpu):
    return 3


@call
def nvmlDeviceGetClockInfo(gpu, kind):
    return gpu.clock


@call
def nvmlDeviceGetCurrentClocksEventReasons(gpu):
    return gpu.reasons


@call
def nvmlDeviceGetCurrentClocksThrottleReasons(gpu):
    return gpu.reasons


@call
def nvmlDeviceGetFieldValues(gpu, ids):
    field = real.c_nvmlFieldValue_t()
    field.value.uiVal = 500_000
    return [field]


@call
def nvmlDeviceGetPowerUsage(gpu):
    return 400_000


@call
def nvmlDeviceGetTotalEnergyConsumption(gpu):
    return int(1e9 + 450_000 * (time.time() - START))


@call
def nvmlDeviceGetMemoryInfo(gpu, version):
    return SimpleNamespace(used=gpu.held + 8 * 10**9 * (is_working(gpu) and not gpu.always))


@call
def nvmlDeviceGetUtilizationRates(gpu):
    return SimpleNamespace(gpu=100 * is_working(gpu), memory=30 * is_working(gpu))


@call
def nvmlDeviceGetComputeRunningProcesses_v3(gpu):
    own = [pid + gpu.pid_shift for pid in work(gpu)["pids"]] if is_working(gpu) else []
    return [SimpleNamespace(pid=pid) for pid in own + gpu.others]


@call
def nvmlGpmQueryDeviceSupport(gpu):
    return SimpleNamespace(isSupportedDevice=gpu.gpm)


@call
def nvmlGpmSampleAlloc():
    return real.c_nvmlGpmSample_t(real.struct_c_nvmlGpmSample_t())


_taken = {}


def take(gpu, sample):
    _taken[bytes(sample)] = gpu, time.time()


@call
def nvmlGpmSampleGet(gpu, sample):
    if gpu.slices:
        raise error("NOT_SUPPORTED")
    take(gpu, sample)


@call
def nvmlGpmMigSampleGet(gpu, instance, sample):
    take(gpu, sample)


@call
def nvmlGpmMetricsGet(request):
    (gpu, first), (_, last) = _taken[bytes(request.sample1)], _taken[bytes(request.sample2)]
    assert last - first > 0.1
    share = max(min(last, work(gpu)["to"]) - max(first, work(gpu)["from"]), 0) / (last - first)
    for metric in request.metrics[: request.numMetrics]:
        value = ({"1": 100, "8": None} | gpu.activity).get(str(metric.metricId), 0)
        metric.nvmlReturn = real.NVML_ERROR_NOT_SUPPORTED if value is None else 0
        metric.value = (value or 0) * share
