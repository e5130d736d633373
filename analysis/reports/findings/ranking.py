"""Runs every rule, and ranks what they find by the time that it could save."""

from collections import Counter
from typing import Any, TypedDict

import numpy as np

from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.metrics.ledger import in_usual_steps
from torchflops.analysis.reports.findings import arithmetic, memory, waiting
from torchflops.analysis.reports.findings.finding import Circumstances, Finding
from torchflops.analysis.reports.places import folded_paths, or_else_its_kind
from torchflops.columns import Array, Coded, Groups, Mask, mask_of

_RULES = (arithmetic.clock, waiting.copies)
_TORCH_RULES = (
    *(arithmetic.matrix_vector, waiting.communication, waiting.host),
    *(memory.chains, memory.casts, memory.optimizer, memory.loss, memory.below_bandwidth),
)
_CUDA_RULES = (arithmetic.float32, arithmetic.math_attention, arithmetic.slow_attention, arithmetic.transposes)
"""Each takes the GPUs' rows of the ledger."""
_WORTH_TELLING = 0.03  # of the busy time
_VISIBLE = 0.005  # of all time
_PLACES, _SMALLEST_PLACE = 3, 0.1  # of the worst


class RankedFinding(TypedDict):
    kind: str
    title: str
    evidence: str
    change: str
    estimated_saving_us: float
    """Over the whole trace, for one GPU."""
    estimated_saving_pct: float
    step_saving_us: float | None
    modules: list[str]
    lines: list[str]
    """With `modules`: the places most to blame, the worst first."""


def find(ledger: Ledger, run: Circumstances) -> list[tuple[RankedFinding, Mask]]:
    """Each with the rows of the ledger that it blames."""
    ledger = ledger.assign(row=np.arange(len(ledger)))
    gpu, folded = ledger[ledger.on_gpu], folded_paths(ledger)
    gpu = in_usual_steps(gpu) if run.steps else gpu
    busy = float(gpu.busy_ns.sum())
    whole = busy + (run.idle_ns or 0)
    # In a benchmark, the slow way was asked for.
    for_torch = (_TORCH_RULES + _CUDA_RULES * run.uses_cuda) * run.uses_torch
    rules = arithmetic.misaligned, *(() if run.is_benchmark else _RULES + for_torch)
    least_ns = max(_WORTH_TELLING * busy, _VISIBLE * whole, 1)
    found = [each for rule in rules for each in rule(gpu, run) if each.saving_ns >= least_ns]

    def ranked(finding: Finding) -> RankedFinding:
        rows, saving_us = finding.rows, finding.saving_ns / 1000 / max(run.devices, 1)
        weights = rows.duration_ns if finding.weights is None else finding.weights
        modules: Coded[Any] = rows.module.map(lambda path: folded.get(path or "", path))
        if isinstance(rows, Ledger):
            modules = or_else_its_kind(rows, modules, "outside modules") if folded else modules
        return {
            "kind": finding.kind,
            "title": finding.title,
            "evidence": finding.evidence,
            "change": finding.change,
            "estimated_saving_us": saving_us,
            "estimated_saving_pct": 100 * finding.saving_ns / whole if whole else 0.0,
            "step_saving_us": saving_us / run.steps if run.steps else None,
            "modules": _worst(modules, weights),
            "lines": _worst(rows.source.map(lambda source: source and source.line), weights),
        }

    found = [*sorted(found, key=lambda each: -each.saving_ns), *arithmetic.above_peak(ledger, run)]
    return [(ranked(each), _blamed(each, ledger)) for each in found]


def _blamed(finding: Finding, ledger: Ledger) -> Mask:
    if not isinstance(rows := finding.rows, Ledger):
        return np.zeros(len(ledger), bool)
    return mask_of(rows.row if finding.weights is None else rows.row[finding.weights > 0], len(ledger))


def _worst(places: Coded[str | None], weights: Array) -> list[str]:
    groups = Groups.of(places := places.distinct())
    totals = Counter(dict(zip(places[groups.first].tolist(), groups.sum(weights).tolist(), strict=True)))
    worst = [(name, total) for name, total in totals.most_common() if name and total > 0][:_PLACES]
    return [name for name, total in worst if total >= _SMALLEST_PLACE * worst[0][1]]
