"""What a step is for."""

from typing import NamedTuple

from torchflops.analysis.formulas.work import Stage, Work


class Signs(NamedTuple):
    trains: bool
    flops: int
    attention_flops: int
    """With the batched products that unfused attention is made of."""
    single_query_flops: int
    fused_attention: bool
    declared: Stage | None
    """By a serving engine's label."""


NO_SIGNS = Signs(False, 0, 0, 0, False, None)


def is_batched(work: Work) -> bool:
    return bool(work.gemm and work.gemm.batch > 1)


def has_one_query(work: Work) -> bool:
    return work.decodes or bool(work.gemm and is_batched(work) and work.gemm.m == 1)


def stages(steps: list[Signs]) -> list[Stage | None]:
    """Decoding attends from one query. Where attention is only batched products, these must also grow."""
    single = [not each.trains and 2 * each.single_query_flops > each.attention_flops for each in steps]
    grows = len({each.single_query_flops for each, is_single in zip(steps, single, strict=True) if is_single}) > 1
    decodes = [is_single and (grows or each.fused_attention) for each, is_single in zip(steps, single, strict=True)]

    def stage(signs: Signs, now: bool, following: bool) -> Stage | None:
        if signs.trains or signs.declared:
            return signs.declared or "train"
        return None if not signs.flops else "decode" if now else "prefill" if following else "eval"

    # A prompt may be read in several steps.
    found: list[Stage | None] = []
    for signs, now in zip(reversed(steps), reversed(decodes), strict=True):
        found.append(stage(signs, now, found[-1] in ("decode", "prefill") if found else any(decodes)))
    return found[::-1]
