"""Joins one trace, and reduces it to a digest."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from torchflops.analysis.devices.hardware import Hardware, identify, known_hardware
from torchflops.analysis.formulas.reasons import UNTIMED, lost_kernels_note
from torchflops.analysis.formulas.registry import Formulas
from torchflops.analysis.join.launches import join
from torchflops.analysis.join.steps import step_numbers
from torchflops.analysis.join.tables import Descriptions, Launches
from torchflops.analysis.join.waits import Waits
from torchflops.analysis.metrics.bench import bench_rows
from torchflops.analysis.metrics.clocks import typical_clocks
from torchflops.analysis.metrics.collectives import exchanges_of
from torchflops.analysis.metrics.digest import Digest, Process, Selection
from torchflops.analysis.metrics.ledger import summed
from torchflops.analysis.metrics.steps import (
    Interval,
    Step,
    measure_steps,
    step_intervals,
    unprofiled_wall_ns,
    unusual_steps,
    with_unprofiled_times,
)
from torchflops.analysis.metrics.unseen import unseen_ns
from torchflops.columns import Groups, indices
from torchflops.trace import Trace
from torchflops.trace.captures import with_captures
from torchflops.trace.events import from_attributes

_Placed = TypeVar("_Placed", Launches, Waits)
_CUDA_MEMORY = 1  # c10::DeviceType::CUDA, which ROCm uses too


@dataclass(frozen=True)
class Assumptions:
    """What an analysis brings to a trace."""

    formulas: Formulas
    hardware: Hardware | None = None
    """Peaks to use in place of those that the trace implies."""
    captures: tuple[Trace, ...] = ()


def _selected(table: _Placed, selection: Selection) -> _Placed:
    if selection.steps:
        table = table[table.step.test(selection.steps.__contains__)]
    if selection.labels:
        table = table[table.labels.test(selection.labels.intersection)]
    return table


class Analysis:
    """One trace, joined."""

    def __init__(self, trace: Trace, name: str, assumptions: Assumptions) -> None:
        self.trace, self.name, self._hardware = with_captures(trace, assumptions.captures), name, assumptions.hardware
        self._began_ns = int(trace.events.start_ns.min(initial=2**63 - 1))
        self._ended_ns = int(trace.events.start_ns.max(initial=0))
        joined = join(self.trace, assumptions.formulas, assumptions.hardware)
        self._launches, self._steps, self._lost = joined.launches, joined.steps, joined.attribution.lost_launches
        self._waits = joined.waits
        self._only_captures = joined.attribution.only_captures

    def launches(self, selection: Selection) -> Launches:
        return _selected(self._launches, selection)

    def digest(self, selection: Selection) -> Digest:
        launches = self.launches(selection)
        unusual = launches.step.isin(*unusual_steps(self._chosen_steps(selection)))
        ledger = summed(launches.assign(stepped_ns=launches.stepped_ns * ~unusual), *Descriptions.declared())
        return Digest(ledger, summed(launches, "rank", "kind", "category"), [self._process(launches, selection)])

    def _process(self, launches: Launches, selection: Selection) -> Process:
        metadata, judged = self.trace.metadata, self._judged(launches)
        steps = self._chosen_steps(selection)
        if selection.labels:
            stage_of = {step.number: step.stage for step in steps}
            steps = [replace(step, stage=stage_of[step.number]) for step in self._measured(judged)]
        devices = judged.device[Groups.of(judged.device_index).first].tolist()
        busy_ns = float(judged.busy_ns.sum())
        wall_ns = self._wall_ns(judged, [self._intervals[step.number] for step in steps], selection)
        withheld = self._timing_withheld(selection)
        allocated, reserved = self._peak_memory()
        calls = self.trace.events.name[self.trace.events.category.isin("runtime")]
        return Process(
            name=self.name,
            metadata=metadata,
            notes=[*metadata.notes, *self._notes(), *self._chosen_peaks()],
            devices=devices,
            steps=steps,
            wall_ns=None if withheld else wall_ns and (unprofiled_wall_ns(steps, busy_ns, len(devices)) or wall_ns),
            busy_ns=busy_ns,
            unseen_ns=0 if self._has_gpu_work or selection != Selection() else unseen_ns(self.trace.events),
            timing_withheld=withheld,
            loads_data=bool(self.trace.events.name.test(lambda name: name.startswith("enumerate(DataLoader)")).any()),
            uses_cuda=not len(calls) or bool(calls.test(lambda name: name.startswith(("cu", "hip"))).any()),
            lacks_kernels=self._kernel_capture_was_off or bool(len(self._lost)),
            peak_allocated_bytes=allocated,
            peak_reserved_bytes=reserved,
            clocks=typical_clocks(judged.sample, judged.duration_ns),
            exchanges=exchanges_of(launches),
            waits=_selected(self._waits, selection),
            host_ns=self._host_ns(),
            bench=bench_rows(self.trace, launches),
            began_ns=self._began_ns,
            ended_ns=self._ended_ns,
            all_steps=frozenset(step for step in self._launches.step.used().values if step is not None),
            all_labels=frozenset(label for path in self._launches.labels.used().values for label in path),
        )

    def _chosen_steps(self, selection: Selection) -> list[Step]:
        return [step for step in self._all_steps if not selection.steps or step.number in selection.steps]

    def _host_ns(self) -> dict[int, int]:
        waited, steps = Counter[int | None](), Groups.of(self._waits.step)
        waited.update(
            dict(zip(self._waits.step[steps.first].tolist(), steps.sum(self._waits.duration_ns), strict=True))
        )
        spans = zip(self._steps.number.tolist(), (self._steps.end - self._steps.start).tolist(), strict=True)
        return {number: max(length - int(waited[number]), 0) for number, length in spans}

    def _judged(self, launches: Launches) -> Launches:
        return launches[launches.on_gpu] if self._has_gpu_work and not launches.on_gpu.all() else launches

    def _measured(self, judged: Launches) -> list[Step]:
        lost_in = Counter(step_numbers(self.trace.events, self._steps, self._lost).tolist())
        lost_in.update(judged.step[judged.reason.isin(UNTIMED)].tolist())
        return measure_steps(judged, self._intervals, lost_in)

    @cached_property
    def _intervals(self) -> dict[int, Interval]:
        return step_intervals(self.trace.events, self._steps, self._launches)

    @cached_property
    def _all_steps(self) -> list[Step]:
        """A step's stage and its unprofiled time rest on the others too, whichever are chosen."""
        judged = self._judged(self._launches)
        gpus = len(Groups.of(judged.device_index)) * self._has_gpu_work
        return with_unprofiled_times(self._measured(judged), self._steps, self.trace.metadata.steps, gpus)

    @cached_property
    def _has_gpu_work(self) -> bool:
        return bool(self._launches.on_gpu.any())

    @cached_property
    def _kernel_capture_was_off(self) -> bool:
        metadata = self.trace.metadata
        if self.trace.events.category.isin("kernel").any() or not metadata.gpus:
            return False
        on_host = self._launches.unit.isin("cpu") & (self._launches.math_ns > 0)
        unsure = self._launches.unit.isin("unknown") & self._launches.kind.isin("cpu")
        return bool(len(self._lost) or unsure.any() or not (metadata.observed.kernels or on_host.any()))

    def _chosen_peaks(self) -> list[str]:
        if not (chosen := self._hardware) or not len(self._launches):
            return []
        used = [device for device in self._launches.device.distinct().values if device.hardware == chosen]
        if not used:
            return [f"The peaks of {chosen.model} were not used: they are for another kind of processor than ran here."]
        return [
            f"This ran on {device.name}, not on {chosen.model}. --hardware changes only the peaks, and every time is "
            f'as it was measured. For an estimate on that device, use `torchflops project --to "{chosen.model}"`.'
            for device in used
            if device.gpu and chosen in known_hardware() and identify(device.gpu) not in (None, chosen)
        ]

    def _notes(self) -> list[str]:
        if self._only_captures:
            return [
                "This trace holds CUDA graph captures, in which nothing runs. Analyse a trace that replays them, and "
                "give this one with --capture."
            ]
        if self._kernel_capture_was_off:
            return [
                "The trace lists a GPU but holds no kernels: kernel capture failed or was off. Profile with "
                "ProfilerActivity.CUDA, and check that CUPTI loads and that no other profiler is running."
            ]
        if len(self._lost) and not self.trace.metadata.observed.counters:
            return [lost_kernels_note(len(self._lost))]
        return []

    def _timing_withheld(self, selection: Selection) -> str | None:
        """Why wall time, and so idle time and MFU, would mislead."""
        if not (observed := self.trace.metadata.observed).wall_time:
            cause = (
                "counting replays each kernel" if observed.counters else "this source lacks the program's own timing"
            )
            return f"{cause}, so the time between calls means nothing"
        if self._only_captures:
            return "the trace only captures graphs"
        if self.trace.metadata.bench_cases:
            return "a benchmark rests between its measurements"
        if self._kernel_capture_was_off:
            return "kernel capture failed or was off"
        if self.trace.metadata.events not in (None, len(self.trace.events)):
            return "events were removed from the file"
        return "a label covers only part of the time" if selection.labels else None

    def _wall_ns(self, judged: Launches, steps: list[Interval], selection: Selection) -> int | None:
        """From the first work to the last, in each window in which the profiler ran."""
        if selection.steps:
            return sum(each.own_ns for each in steps)
        if len(self._lost) or not len(judged):
            return None
        events = self.trace.events
        starts = np.concatenate([judged.start_ns, np.array([each.start for each in steps], np.int64)])
        ends = np.concatenate([judged.start_ns + judged.duration_ns, np.array([each.end for each in steps], np.int64)])
        windows = Groups.of(np.searchsorted(np.sort(events.start_ns[events.category.isin("window")])[1:], starts))
        return int((windows.max(ends) - windows.min(starts)).sum())

    def _peak_memory(self) -> tuple[int | None, int | None]:
        metadata, events = self.trace.metadata, self.trace.events
        if metadata.peak_allocated_bytes is not None or metadata.peak_reserved_bytes is not None:
            return metadata.peak_allocated_bytes, metadata.peak_reserved_bytes
        readings = events.attributes[indices(events.category.isin("memory"))].map(from_attributes).values
        on_gpu = [each for each in readings if each.get("memory_device_type") == _CUDA_MEMORY]
        allocated, reserved = (
            max((each[name] for each in on_gpu if isinstance(each.get(name), int)), default=None)
            for name in ("allocated", "reserved")
        )
        return allocated, reserved
