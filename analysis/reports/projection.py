"""An estimate of a run on another GPU: its step time, its MFU and whether it fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Literal, TypedDict

import numpy as np

from torchflops.analysis.devices.hardware import Device, Hardware
from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.metrics.ledger import ratio
from torchflops.analysis.metrics.mfu import percent_of_peak
from torchflops.analysis.metrics.projection import Projected, projected, substitute
from torchflops.analysis.reports import fields as f
from torchflops.analysis.reports.fields import Field
from torchflops.analysis.reports.results import Results
from torchflops.analysis.reports.typical import Typical, timed_alike, typical_step
from torchflops.analysis.reports.views.catalogue import check_splits, views_named
from torchflops.analysis.reports.views.combined import split_ledger
from torchflops.analysis.reports.views.grouping import column_of
from torchflops.analysis.reports.views.sheet import Columns, Row, Sheet, Tree
from torchflops.columns import Groups
from torchflops.errors import TorchflopsError

# How far busy time may be off beyond what the kernels' bounds leave open: other kernels run on another architecture.
_SAME_ARCHITECTURE, _SAME_MAKER, _OTHER_MAKER = 1.05, 1.25, 1.5
_FOLLOWS_THE_HOST = 0.1  # idle
_PROFILERS_STRETCH = 2.0  # of the host's time, at most
_LAUNCH_US = 15  # the host's time for an eager launch
_CONTEXT_BYTES = 2**30
MEASURES = [
    Field("measured_us", f.TIME, "measured", "Its time in the trace"),
    Field("projected_us", f.TIME, "projected", "The estimate for the other GPU"),
    Field("low_us", f.TIME, "from", "The estimate if all of its time follows its bound, or none, whichever is less"),
    Field("high_us", f.TIME, "to", "The greater of those two"),
    Field("speedup", f.RATIO, "speed-up", "The measured time over the projected"),
    Field("bound", f.TEXT, "bound by", "What sets most of its time on the other GPU"),
]


class ProjectionSummary(TypedDict):
    source: str
    target: str
    per: Literal["step", "run"]
    measured_busy_us: float
    busy_us: float
    busy_low_us: float
    busy_high_us: float
    measured_step_us: float | None
    step_us: float | None
    step_low_us: float | None
    step_high_us: float | None
    speedup: float
    host_us: float | None
    """What the host needs for a step, below which no GPU takes it."""
    host_bound: bool
    measured_mfu_pct: float | None
    mfu_pct: float | None
    mfu_low_pct: float | None
    mfu_high_pct: float | None
    memory_needed_bytes: int | None
    memory_bytes: int | None
    memory_fits: bool | None
    categories: list[Row]
    notes: list[str]


@dataclass(frozen=True)
class Elsewhere:
    run: Results
    target: Hardware

    def __post_init__(self) -> None:
        devices = self.run.ledger.device[self.run.ledger.on_gpu].distinct().values
        if not devices:
            raise TorchflopsError("project needs a trace with GPU kernels, and this one has none")
        if self.run.summary["bench"] or self.run.observed.counters:
            raise TorchflopsError("project needs the trace of a program, not one from `bench` or `count`")
        if len({device.hardware for device in devices}) > 1:
            raise TorchflopsError("project needs a run on one kind of GPU")
        if not (devices[0].hardware and devices[0].hardware.bandwidth_gbs):
            raise TorchflopsError(
                f"the peaks and bandwidth of {devices[0].name} are not known; give them with --hardware"
            )
        if not (self.target.describes(gpu=True) and self.target.bandwidth_gbs):
            raise TorchflopsError(f"{self.target.model} is not a GPU whose peaks and bandwidth are known")

    @cached_property
    def _typical(self) -> Typical:
        return typical_step(self.run)

    @cached_property
    def _source(self) -> Hardware:
        return next(filter(None, (each.hardware for each in self.run.ledger.device.used().values if each.is_gpu)))

    def _projected(self, ledger: Ledger) -> tuple[Ledger, Projected]:
        return (gpu := ledger[ledger.on_gpu]), projected(gpu, self._source, self.target)

    def by(self, names: str | Sequence[str], tree: Tree) -> Sheet:
        check_splits(views := views_named(names, tree), "projected", but_for="step")
        splits = [view.split for view in views if view.split]
        ledger, times = self._projected(split_ledger(self._typical.results, splits, tree))
        keys = {key: ledger.columns[column_of(key)].distinct() for split in splits for key in split.keys}
        groups = Groups.of(*keys.values())
        sums = [groups.sum(each) / 1000 / self._typical.parts for each in (ledger.duration_ns, *times[:3])]
        by_bound = [groups.sum(times.likely_ns * times.bound.isin(each)) for each in times.bound.values]
        bounds = np.array(times.bound.values, object)[np.argmax(by_bound, axis=0)]
        columns: Columns = {key: column[groups.first] for key, column in keys.items()}
        columns |= dict(zip(MEASURES, (*sums, ratio(sums[0], sums[1]), bounds), strict=True))
        return Sheet(columns)[np.argsort(-sums[0], kind="stable")]

    @cached_property
    def summary(self) -> ProjectionSummary:
        step, totals = self.run.summary["steps"], self.run.summary["totals"]
        busy_us = step["busy_us"] if step else totals["busy_us"] / self._gpus
        idle_us = step["idle_us"] if step else totals["wall_us"] and max(totals["wall_us"] - busy_us, 0)
        busy = [busy_us * each for each in self._busy_factors()]
        times, host_us = ([], None) if idle_us is None else self._step_times(busy_us, idle_us, busy)
        peak = self.run.reference.on(Device(self.target.model, True, self.target))
        mfu = [
            percent_of_peak(step["model_flops"], 1000 * each, peak * step["devices"])
            if step and step["mfu_pct"] and step["model_flops"] and peak and each
            else None
            for each in times or [0] * 3
        ]
        needed, room, fits = self._memory()
        return {
            "source": self._source.model,
            "target": self.target.model,
            "per": "step" if step else "run",
            "measured_busy_us": busy_us,
            "busy_us": busy[0],
            "busy_low_us": busy[1],
            "busy_high_us": busy[2],
            "measured_step_us": None if idle_us is None else busy_us + idle_us,
            "step_us": times[0] if times else None,
            "step_low_us": times[1] if times else None,
            "step_high_us": times[2] if times else None,
            "speedup": (busy_us + (idle_us or 0)) / max((times or busy)[0], 1e-9),
            "host_us": host_us,
            "host_bound": bool(times and host_us == times[0]),
            "measured_mfu_pct": step and step["mfu_pct"],
            "mfu_pct": mfu[0],
            "mfu_low_pct": mfu[2],
            "mfu_high_pct": mfu[1],
            "memory_needed_bytes": needed,
            "memory_bytes": room,
            "memory_fits": fits,
            "categories": self.by("category", Tree()).rows(),
            "notes": list(self._notes()),
        }

    @property
    def _gpus(self) -> int:
        return sum(len(each.devices) for each in self.run.job.digest.processes)

    def _busy_factors(self) -> list[float]:
        """The likely, the least and the most. Kernels are taken to overlap as they did."""
        ledger, times = self._projected(self._typical.results.ledger)
        alone = ledger.busy_ns / ledger.duration_ns.clip(1) / max(ledger.busy_ns.sum(), 1)
        likely, least, most = (float((each * alone).sum()) for each in times[:3])
        return [likely, least / self._doubt, most * self._doubt]

    @property
    def _doubt(self) -> float:
        both = self._source, self.target
        if len({(each.device_names or ("",))[0].startswith("AMD") for each in both}) > 1:
            return _OTHER_MAKER
        is_alike = len({each.compute_capability for each in both}) == 1
        return 1.0 if self._source == self.target else _SAME_ARCHITECTURE if is_alike else _SAME_MAKER

    def _step_times(self, busy_us: float, idle_us: float, busy: list[float]) -> tuple[list[float], float]:
        """The likely, the least and the most, and the host's likely time."""
        run, own_us = self._typical.results, busy_us + idle_us
        processes = run.job.digest.processes
        if idle_us > _FOLLOWS_THE_HOST * own_us:
            # Idle time after the host has waited for the GPU stays. Other idle time can fill up with slower kernels.
            waited_us = sum(int(each.waits.duration_ns[each.waits.drains].sum()) for each in processes) / 1000
            waited_us /= self._typical.parts if run.steps else self._gpus
            host_us, kept_us = max(own_us - waited_us, idle_us), min(idle_us, waited_us)
            stretch = _PROFILERS_STRETCH if run.summary["totals"]["time_base"] == "profiled" else 1
            hosts, idles = (host_us, host_us / stretch, host_us), (kept_us, kept_us, kept_us)
            idles = (kept_us, kept_us, idle_us) if busy[2] > busy_us * self._doubt else idles
        else:  # the host ran ahead, until a full queue or a synchronisation stopped it
            span_us = median([each.host_ns[step.number] / 1000 for each in processes for step in each.steps] or [0])
            most_us = min([own_us, *(each.host_ns / 1000 for each in timed_alike(run) if each.host_ns)])
            # A full queue holds the host back in many short calls too, so its span is only an upper bound.
            launches = float((run.ledger.launches - run.ledger.replayed).sum()) / self._typical.parts
            likely_us = min(span_us / _PROFILERS_STRETCH, most_us, _LAUNCH_US * launches)
            hosts, idles = (likely_us, 0, min(span_us, most_us)), (idle_us,) * 3
        return [max(host, gpu + idle) for host, gpu, idle in zip(hosts, busy, idles, strict=True)], hosts[0]

    def _memory(self) -> tuple[int | None, int | None, bool | None]:
        """Between what tensors took and what the allocator held, it may or may not fit."""
        memory, room = self.run.summary["memory"], self.target.memory_gb and round(self.target.memory_gb * 2**30)
        least = memory["peak_allocated_bytes"]
        most = memory["peak_reserved_bytes"] and memory["peak_reserved_bytes"] + _CONTEXT_BYTES
        if not room:
            return least, None, None
        if (self._source.memory_gb or np.inf) <= (self.target.memory_gb or 0) or (most and most <= room):
            return least, int(room), True
        return least, int(room), False if least and least > room else None

    def _notes(self) -> Iterator[str]:
        ledger, summary = self._typical.results.ledger, self.run.summary
        rows = ledger[ledger.on_gpu & (ledger.math_ns + ledger.unknown_ns > 0) & ~ledger.precision.isin("unknown")]
        for unit, precision in dict.fromkeys(zip(rows.unit.tolist(), rows.precision.tolist(), strict=True)):
            if (used := (substitute(self.target, unit, precision) or ("bf16",))[0]) != precision:
                yield f"{self.target.model} has no known {precision} peak, so that work is taken to run as {used}."
        if self._doubt > _SAME_ARCHITECTURE:
            yield "Other kernels run on that architecture. They are taken to come as close to their bounds as these do."
        if (unknown := 100 - (summary["coverage"]["counted_pct"] or 100)) >= 5:
            yield f"{unknown:.0f}% of the time has no FLOP count, so its bound is a guess from the kernels' names."
        if (
            ledger.busy_ns * (ledger.is_host_copy | ledger.category.isin("collectives"))
        ).sum() > ledger.busy_ns.sum() / 20:
            yield "Collectives and host copies keep their time, since the links there are not known."
        if (
            summary["totals"]["time_base"] == "profiled"
            and (summary["totals"]["idle_pct"] or 0) > 100 * _FOLLOWS_THE_HOST
        ):
            yield "The host's time here holds the profiler's overhead; `torchflops record` also times steps without it."
