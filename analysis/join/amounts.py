"""The launch table's numbers. FLOPs are Python integers, which never wrap."""

import numpy as np

from torchflops.analysis.devices.hardware import Device
from torchflops.analysis.formulas.work import Gemm
from torchflops.analysis.join.overlap import busy_shares, idle_before
from torchflops.analysis.join.sharing import Shares, gradient_parts, leaders
from torchflops.analysis.join.tables import Launches
from torchflops.analysis.join.tiles import Tiling, tiling
from torchflops.columns import NONE, Array, Groups, apply, indices, take
from torchflops.trace.events import Events
from torchflops.trace.spans import Spans

_PRIORITY = {"copies": 0, "collectives": 1}
_COMPUTE_PRIORITY = 2
_STALL_NS = 500_000  # no launch takes the host this long


def with_work(table: Launches) -> Launches:
    """Each row's share of its call's FLOPs and bytes, or else what the hardware counted or copied."""
    groups, halved = Groups.of(table.call), np.zeros(len(table), bool)
    if (two_gradients := table.work.test(lambda work: work.two_gradients)).any():
        part = np.where(two_gradients, gradient_parts(groups, table.traits, table.carrying), 0)
        groups, halved = Groups.of(table.call, part), part > 0
    shares = Shares(groups, table.carrying, table.duration_ns)

    def shared(name: str, where: Array) -> Array:
        totals = table.work.map(lambda work: getattr(work, name) or 0).array()
        totals[halved] //= 2
        return np.where(where, shares.of(totals), 0)

    counted_flops = table.counters.map(lambda each: each.largest if each else 0).array()
    observed_bytes = table.bytes.clip(0) + table.counters.map(lambda each: (each and each.dram_bytes) or 0).array(float)
    return table.assign(
        flops=np.where(table.basis.isin("counted") & table.on_gpu, counted_flops, shared("flops", table.has_flops)),
        epilogue_flops=shared("epilogue_flops", table.has_flops),
        recomputed_flops=shared("recomputed_flops", table.has_flops),
        counted_flops=counted_flops,
        bytes=np.where(observed_bytes > 0, observed_bytes, shared("bytes", table.carrying).astype(float)),
        whole=table.has_flops & (groups.sum(table.carrying) == 1)[groups.ids],
    )


def with_padding(table: Launches) -> Launches:
    """What the hardware did: counted, or else from the tile of a kernel that computed a whole product."""
    gemms = table.gemm.take(np.where(table.whole, np.arange(len(table)), NONE), None)
    tiles = apply(_tiling, gemms, table.kernel, table.grid, table.device)
    rows = indices(tiles.test(bool) & table.counters.isin(None))
    real_multiplies = table.flops[rows] // table.gemm[rows].map(lambda gemm: gemm and gemm.flops).array()
    executed = table.counted_flops.copy()
    executed[rows] = real_multiplies * tiles[rows].map(lambda each: each and each.padded.flops).array()
    return table.assign(
        executed_flops=executed,
        unestimated=table.has_flops & (executed == 0),
        wave_fill=tiles.map(lambda each: each.wave_fill if each else 1.0).array(float),
    )


def _tiling(gemm: Gemm | None, kernel: str, grid: str | None, device: Device) -> Tiling | None:
    return tiling(kernel, gemm, grid, device.gpu.sm_count if device.gpu else None) if gemm and device.is_gpu else None


def with_times(table: Launches) -> Launches:
    """The peak, and the parts of `duration_ns` that each rate is taken over."""
    ran_as = table.device, table.unit, table.precision, table.kernel
    peak = apply(lambda device, *rest: device.hardware and device.hardware.peak(*rest), *ran_as).distinct()
    calls, duration = Groups.of(table.call), table.duration_ns
    priority = table.category.map(lambda each: _PRIORITY.get(each, _COMPUTE_PRIORITY)).array(np.int8)
    devices = Groups.of(table.device_index, table.device).ids
    waits = idle_before(table.start_ns, duration, devices)
    bandwidth = table.device.map(lambda device: (device.hardware and device.hardware.bandwidth_gbs) or np.inf)
    streaming_ns = table.bytes / bandwidth.array(float) * ~table.is_host_copy
    return table.assign(
        streaming_ns=streaming_ns,
        streamed_ns=duration * (streaming_ns > 0),
        stepped_ns=duration * ~table.step.isin(None),
        peak=peak,
        busy_ns=busy_shares(table.start_ns, duration, devices, priority),
        launch_wait_ns=waits * (waits < _STALL_NS),
        stall_ns=waits * (waits >= _STALL_NS),
        replayed=table.replay != NONE,
        math_ns=duration * table.has_flops,
        call_ns=duration * calls.max(table.has_flops)[calls.ids],
        rated_ns=duration * (table.has_flops & ~peak.isin(None)),
        ideal_ns=table.flops.astype(float) * peak.map(lambda each: 1e-3 / each if each else 0).array(float),
        unknown_ns=duration * table.basis.isin("unknown"),
        bounded_ns=duration * table.basis.isin("upper_bound"),
        bytes_ns=duration * (table.bytes > 0),
    )


def profiler_flops(events: Events, table: Launches) -> Array:
    """torch's estimates as it sums them, nested repeats included, each on one row of its operator."""
    estimated = indices(events.profiler_flops > 0)
    if not len(estimated):
        return np.zeros(len(table), object)
    outermost = Spans(events, estimated).outermost()
    totals = np.zeros(len(events), np.int64)
    np.add.at(totals, outermost.around(estimated), events.profiler_flops[estimated])
    owner = outermost.around(table.origin)
    leads = leaders(Groups.of(owner, table.replay), table.carrying) == np.arange(len(table))
    return np.where(leads, take(totals, owner, 0), 0).astype(object)
