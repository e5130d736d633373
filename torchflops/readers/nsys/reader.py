"""A trace for each process that used a GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from torchflops.columns import NONE, Coded, Groups, Table, apply
from torchflops.errors import ForeignFileError, TorchflopsError
from torchflops.markers import WHOLE_GRAPH
from torchflops.readers.nsys.database import Database, database_of
from torchflops.readers.nsys.ranges import ranges
from torchflops.readers.opened import Opened
from torchflops.trace import Trace
from torchflops.trace.events import DEVICE_CATEGORIES, Events, event_table
from torchflops.trace.metadata import Gpu, Metadata, Observed

_ID = 2**24  # a global thread is a machine, a process and a thread, and each of the last two has so many values
_ON_DEVICE = {
    "start_ns": "start",
    "duration_ns": "end - start",
    "device": "deviceId",
    "stream": "streamId",
    "correlation": "correlationId",
    "thread": "globalPid",
}
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 3: "HtoA", 4: "AtoH", 5: "AtoA", 6: "AtoD", 7: "DtoA", 8: "DtoD", 9: "HtoH"}
_DIRECTIONS |= {10: "PtoP", 11: "HtoD", 12: "DtoH", 13: "DtoD"}  # the last three are of unified memory
_MEMORIES = dict(enumerate(("Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static")))
_VERSION = re.compile(r"(_pt[sd][sz])?(_v\d+)?(_pt[sd][sz])?$")


def read_all(opened: Opened) -> list[Trace]:
    with database_of(opened) as database:
        if "StringIds" not in database.tables:
            raise ForeignFileError("not a trace: this SQLite file is not an export of Nsight Systems")
        if not (traces := traces_in(database)):
            raise TorchflopsError("it holds no work on a GPU; profile with `nsys profile --trace cuda,nvtx`")
        return traces


def traces_in(database: Database) -> list[Trace]:
    with ThreadPoolExecutor(2) as pool:  # SQLite works without Python's lock
        parts = list(pool.map(lambda read: read(database), (_kernels, _calls, ranges, _copies, _fills, _graphs)))
    events = Events.concat([part.select(*Events.declared()) for part in parts])
    began_ns = next((int(time) for (time,) in database.rows_of("TARGET_INFO_SESSION_START_TIME", "utcEpochNs")), 0)
    process, on_device = events.thread // _ID, events.category.isin(*DEVICE_CATEGORIES)
    events = events.assign(start_ns=events.start_ns + began_ns, thread=np.where(on_device, NONE, events.thread % _ID))
    working = np.unique(process[on_device]).tolist()
    own = (events if (rows := process == each).all() else events[rows] for each in working)
    return [Trace(each, _metadata(database, each, number)) for each, number in zip(own, working, strict=True)]


def _events(table: Table, category: str, name: Coded[str], **more: Coded[str | None]) -> Events:
    known = {key: column for key, column in table.columns.items() if key in Events.declared()}
    known |= {"device": known["device"].astype(np.int32)} if "device" in known else {}
    return event_table(len(name), **known | more | {"category": Coded.full(len(name), category), "name": name})


def _kernels(database: Database) -> Events:
    sizes = {"grids": "gridX << 32 | gridY << 16 | gridZ", "blocks": "blockX << 32 | blockY << 16 | blockZ"}
    table = database.numbers("CUPTI_ACTIVITY_KIND_KERNEL", **_ON_DEVICE, **sizes, names="demangledName")
    grid, block = (apply(_unpacked, table.columns[each]) for each in sizes)
    return _events(table, "kernel", database.strings(table.columns["names"]), grid=grid, block=block)


def _unpacked(sizes: int) -> str | None:
    return f"[{sizes >> 32},{sizes >> 16 & 0xFFFF},{sizes & 0xFFFF}]"


def _calls(database: Database) -> Events:
    columns = {"start_ns": "start", "duration_ns": "end - start", "thread": "globalTid", "correlation": "correlationId"}
    table = database.numbers("CUPTI_ACTIVITY_KIND_RUNTIME", **columns, names="nameId")
    names = database.strings(table.columns["names"]).map(lambda name: _VERSION.sub("", name))
    return _events(table, "runtime", names.distinct())


def _copies(database: Database) -> Events:
    """Named as Kineto names them."""

    def name(direction: int, *memories: int) -> str:
        way = " -> ".join(_MEMORIES.get(each, "Unknown") for each in memories)
        return f"Memcpy {_DIRECTIONS.get(direction, 'Unknown')} ({way})"

    kinds = {"direction": "copyKind", "source": "srcKind", "target": "dstKind"}
    table = database.numbers("CUPTI_ACTIVITY_KIND_MEMCPY", **_ON_DEVICE, **kinds, bytes="bytes")
    return _events(table, "memcpy", apply(name, *(table.columns[each] for each in kinds)))


def _fills(database: Database) -> Events:
    table = database.numbers("CUPTI_ACTIVITY_KIND_MEMSET", **_ON_DEVICE, bytes="bytes")
    return _events(table, "memset", Coded.full(len(table), "Memset (Device)"))


def _graphs(database: Database) -> Events:
    """By default nsys times a graph as a whole."""
    table = database.numbers("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", **_ON_DEVICE)
    return _events(table, "kernel", Coded.full(len(table), WHOLE_GRAPH))


def _metadata(database: Database, events: Events, process: int) -> Metadata:
    uses_torch = bool(events.name.test(lambda name: name.startswith("aten::") or "at::native" in name).any())
    return Metadata(
        source="nsys",
        observed=Observed(
            kernels=True, host_work=False, shapes=True, wall_time=True, allocator=False, torch=uses_torch
        ),
        # Processes that ran at the same time are one job, whichever files they are in.
        command_id="nsys",
        alive_s=(int(events.start_ns.min()) / 1e9, int((events.start_ns + events.duration_ns).max()) / 1e9),
        pid=process % _ID,
        gpus=_gpus(database, process % _ID),
        peak_reserved_bytes=_peak_memory(database, process),
    )


def _gpus(database: Database, pid: int) -> list[Gpu]:
    """A process numbers the GPUs that it may see in its own way."""
    details = database.optional("TARGET_INFO_GPU", "computeMajor", "computeMinor", "smCount", "totalMemory")
    columns = "id, ifnull(name, ''), {} || '.' || {}, {}, {}".format(*details)
    gpus = {number: rest for number, *rest in database.rows_of("TARGET_INFO_GPU", columns)}
    seen = dict(database.rows_of("TARGET_INFO_CUDA_DEVICE", "cudaId, gpuId", f"pid = {pid}"))
    return [Gpu(index, *gpus[each]) for index, each in (seen or {each: each for each in gpus}).items() if each in gpus]


def _peak_memory(database: Database, process: int) -> int | None:
    """Of what it allocated on one GPU, which nsys records only if asked."""
    change = "CASE memoryOperationType WHEN 0 THEN bytes ELSE -bytes END"
    own = f"globalPid >> 24 = {process} AND memKind > 1 ORDER BY start"
    if not (rows := database.rows_of("CUDA_GPU_MEMORY_USAGE_EVENTS", f"deviceId, {change}", own)):
        return None
    devices, changes = np.array(rows, np.int64).T
    return max(int(np.cumsum(changes[each]).max()) for each in Groups.of(devices).rows())
