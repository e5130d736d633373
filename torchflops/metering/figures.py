"""A finished step's row, from its count and its time."""

from collections import Counter
from typing import Any, NamedTuple

from torchflops.analysis.devices.hardware import Hardware, device_of
from torchflops.analysis.formulas.reasons import UNKNOWN_OPERATOR
from torchflops.analysis.formulas.work import BASES, Stage
from torchflops.analysis.metrics.mfu import BOUND_ABOVE_PEAK, ReferencePeak, percent_of_peak, too_much_uncounted
from torchflops.analysis.metrics.stages import NO_SIGNS, stages
from torchflops.capture.gpus import visible_gpus
from torchflops.metering.calls import CPU
from torchflops.metering.count import Count
from torchflops.trace.metadata import OWN_PROFILE, Metadata

Row = dict[str, Any]
"""With the first of `meter_file.COLUMNS`."""
STALE = "the model's work changed in a way that the meter noticed only later"
UNSEEN = "no arithmetic was seen in this step"
_UNTIMED = "the step began and ended on different GPUs"


class _Totals(NamedTuple):
    work: Count
    flops: int
    peak: float | None
    stage: Stage | None


class Figures:
    def __init__(self, hardware: Hardware | None, reference: ReferencePeak) -> None:
        self._hardware, self._reference = hardware, reference
        self._peaks: dict[frozenset[int], float | None] = {}
        self._last: _Totals | None = None
        self._last_decode = NO_SIGNS

    def row(self, step: int, count: Count, time_ns: int | None, tokens: int | None) -> Row:
        if not (self._last and self._last.work.flops is count.flops and self._last.work.signs == count.signs):
            self._last = self._totals(count)
        _, flops, peak, stage = self._last
        why_not = count.spoiled or _uncounted(count, time_ns) or (None if flops else UNSEEN)
        known = None if why_not else flops
        row = rates(known, time_ns, tokens, peak, count.basis)
        withheld = why_not or row["mfu_withheld"] or (None if peak else self._reference.if_unknown)
        return {"step": step, "stage": stage, **row, "mfu_withheld": withheld}

    def _totals(self, count: Count) -> _Totals:
        """Where a GPU computes, what the CPU does beside it is no part of its MFU."""
        devices = frozenset(count.gpus or (CPU,))
        if devices not in self._peaks:
            metadata = Metadata(source="meter", observed=OWN_PROFILE, gpus=visible_gpus() if count.gpus else [])
            found = (device_of(each, each != CPU, metadata, self._hardware) for each in devices)
            self._peaks[devices] = self._reference.of_all(found)
        stage = stages([self._last_decode, count.signs])[-1]
        self._last_decode = count.signs if count.signs.single_query_flops and stage != "train" else self._last_decode
        return _Totals(count, sum(count.flops[each] for each in devices), self._peaks[devices], stage)


def rates(flops: int | None, time_ns: float | None, tokens: int | None, peak: float | None, basis: str) -> Row:
    mfu_pct = percent_of_peak(flops, time_ns, peak) if flops and time_ns and peak else None
    too_loose = basis == "upper_bound" and (mfu_pct or 0) > 100
    return {
        "model_flops": flops,
        "flops_basis": basis if flops else "unknown",
        "step_us": time_ns and time_ns / 1000,
        "tflops": flops / time_ns / 1000 if flops and time_ns and not too_loose else None,
        "mfu_pct": None if too_loose else mfu_pct,
        "tokens": tokens,
        "tokens_per_second": 1e9 * tokens / time_ns if tokens is not None and time_ns else None,
        "mfu_peak_tflops": peak,
        "mfu_withheld": BOUND_ABOVE_PEAK if too_loose else None if time_ns else _UNTIMED,
    }


def withdrawn(row: Row) -> Row:
    time_ns = row["step_us"] and 1000 * row["step_us"]
    return row | rates(None, time_ns, row["tokens"], row["mfu_peak_tflops"], "unknown") | {"mfu_withheld": STALE}


def together(rows: list[Row]) -> Row:
    """One step on all ranks. It takes as long as the slowest."""

    def total(name: str, combine: Any = sum) -> Any:
        return None if any(row[name] is None for row in rows) else combine(row[name] for row in rows)

    time_us = total("step_us", max)
    peak = total("mfu_peak_tflops")
    basis = max((row["flops_basis"] for row in rows), key=BASES.index)
    found = rates(total("model_flops"), time_us and 1000 * time_us, total("tokens"), peak, basis)
    withheld = next((row["mfu_withheld"] for row in rows if row["mfu_withheld"]), None)
    found["mfu_withheld"] = (withheld or found["mfu_withheld"]) if found["mfu_pct"] is None else None
    return {"step": rows[-1]["step"], "stage": rows[-1]["stage"], **found}


def _uncounted(count: Count, step_ns: int | None) -> str | None:
    if not count.uncounted:
        return None
    times = Counter[tuple[str, str]]()
    for call, runs in count.uncounted.items():
        if call.device != CPU or not count.gpus:
            name = call.name, call.work.reason or UNKNOWN_OPERATOR
            if (time_ns := call.time_ns) is None or not step_ns:
                return "{} has no FLOP count ({})".format(*name)
            times[name] += runs * time_ns
    share = times and step_ns and too_much_uncounted(min(times.total() / step_ns, 1))
    return "{}, most of all {} ({})".format(share, *times.most_common(1)[0][0]) if share else None
