"""What serving engines say of each step in their labels."""

import re
from collections import Counter
from typing import NamedTuple

from torchflops.analysis.formulas.registry import Lengths
from torchflops.analysis.formulas.work import Stage
from torchflops.columns import Array, Coded, apply
from torchflops.trace.events import Events
from torchflops.trace.spans import Spans

_NUMBER = r"(\d{1,18})"
# The sums, over requests, of queries, of keys, of queries squared, and of queries times keys; or just the queries.
_SUMS = rf"\((?:sq)?{_NUMBER}(?:sk{_NUMBER}sqsq{_NUMBER}sqsk{_NUMBER})?\)"
_VLLM = re.compile(rf"execute_(?:\d+_)?context_\d+{_SUMS}_generation_\d+{_SUMS}")
_SGLANG = re.compile(r"step\[([A-Z_\d]+) ((?:\w+=\d{1,18} ?)+)")
_SGLANG_STAGES: dict[str, Stage] = {"EXTEND": "prefill", "SPLIT_PREFILL": "prefill", "MIXED": "mixed"}
_DECODING = ("DECODE", "VERIFY", "TARGET_VERIFY", "DRAFT")


class Batch(NamedTuple):
    stage: Stage | None = None
    tokens: int | None = None
    lengths: Lengths | None = None


def batch_of(label: str) -> Batch | None:
    if found := _VLLM.match(label):
        (new, *of_new), (old, *of_old) = (
            [int(each or 0) for each in half] for half in (found.groups()[:4], found.groups()[4:])
        )
        stage: Stage | None = "mixed" if new and old else "prefill" if new else "decode" if old else None
        return Batch(stage, new + old, _lengths(new + old, *map(sum, zip(of_new, of_old, strict=True))))
    if found := _SGLANG.match(label):
        said = Counter({name: int(value) for name, _, value in (each.partition("=") for each in found[2].split())})
        sums = [said[f"c_{name}"] + said[f"g_{name}"] for name in ("sq", "sk", "sqsq", "sqsk")]
        tokens = sums[0] or said["toks"] or said["bs"] * (found[1] == "DECODE")
        stage = "decode" if found[1].startswith(_DECODING) else _SGLANG_STAGES.get(found[1])
        return Batch(stage, tokens or None, _lengths(*sums))
    return None


def _lengths(queries: int, keys: int, squares: int, products: int) -> Lengths | None:
    return Lengths(queries, keys, products - (squares - queries) // 2) if keys else None


def engine_labels(events: Events) -> Spans:
    return Spans(events, events.name.test(batch_of, among=events.category.isin("label")))


def batches(events: Events, rows: Array) -> Coded[Batch | None]:
    """For each host event. One step may have a label of each kind, one inside the other."""
    labels = engine_labels(events)

    def merged(inner: str, outer: str) -> Batch | None:
        found = list(filter(None, map(batch_of, (inner, outer))))
        return Batch(*(next(filter(None, each), None) for each in zip(*found, strict=True))) if found else None

    if not len(labels.rows):
        return Coded.full(len(rows), None)
    return apply(merged, *(events.name.take(each.around(rows), "") for each in (labels, labels.outermost())))
