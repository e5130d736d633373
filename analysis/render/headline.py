"""The lines that open a report: the run's own rate, its MFU and its steps."""

from collections.abc import Iterator

from torchflops.analysis.metrics.utilisation import TypicalStep
from torchflops.analysis.render.blocks import Line
from torchflops.analysis.reports.formatting import flop_rate, percent, scaled, significant, time
from torchflops.analysis.reports.records import JobRecord, Summary

_WORDS: dict[str | None, str] = {"unknown": "at least ", "upper_bound": "at most "}
_WHY_BOUND: dict[str | None, str] = {
    "at least": "; the profiler slows steps",
    "at most": "; some FLOPs are an upper bound",
    "roughly": "; some FLOPs are an upper bound, and the profiler slows steps",
}
_HFU_APART = 1.02


def headline(summary: Summary) -> Iterator[Line]:
    totals, stages = summary["totals"], summary["stages"]
    if not any(step["model_tflops"] for step in stages):
        yield Line(_rate_of_run(summary), "Rate")
    yield from step_lines(summary)
    if totals["tflops_with_copies"] and totals["host_copies_us"] > 0.05 * totals["busy_us"]:
        yield Line(
            f"while the GPU is busy, {flop_rate(totals['tflops_without_copies'] or 0)} without host copies and "
            f"{flop_rate(totals['tflops_with_copies'])} with them",
            "Copies",
        )
    if job := summary["job"]:
        yield Line(_job(job), "Job")


def _bound(summary: Summary, basis: str | None) -> str:
    """A sum that lacks some work and overstates other work is no bound."""
    return "roughly " if basis == "unknown" and summary["coverage"]["upper_bound_pct"] else _WORDS.get(basis, "")


def _rate_of_run(summary: Summary) -> str:
    totals, bound = summary["totals"], _bound(summary, summary["totals"]["flops_basis"])
    flops = "unknown FLOPs" if totals["flops"] is None else f"{bound}{scaled(totals['flops'])}FLOP"
    if totals["wall_tflops"]:
        base = "of wall time" if totals["time_base"] == "profiled" else "without the profiler"
        where = " over all ranks" * bool(summary["job"])
        return f"{bound}{flop_rate(totals['wall_tflops'])}{where}: {flops} in {time(totals['wall_us'] or 0)} {base}"
    on_gpu = any(device["is_gpu"] for device in summary["devices"])
    work = f"{flops} in {time(totals['busy_us'])} of {'GPU' if on_gpu else 'operator'} time"
    rate = totals["tflops_with_copies"]
    return f"{bound}{flop_rate(rate)}{' a device' * bool(summary['job'])}: {work}" if rate else work


def step_lines(summary: Summary) -> Iterator[Line]:
    for step in (stages := summary["stages"]):
        own_us, stage = step["unprofiled_step_us"] or step["step_us"], step["stage"] or "other" * (len(stages) > 1)
        if step["model_tflops"]:
            bound = _bound(summary, step["flops_basis"])
            rate = flop_rate(step["model_tflops"]) + " over all devices" * (step["devices"] > 1)
            work, kind = f"{scaled(step['model_flops'] or 0)}FLOP", f"{stage} step".strip()
            length = time(own_us) + " under the profiler" * (not step["unprofiled_step_us"])
            yield Line(f"{bound}{rate}: the model does {bound}{work} in a typical {kind} of {length}", "Rate")
        yield Line(_mfu(step, summary["causal_attention"] and step is stages[0]), "MFU")
        text = f"{step['count']} {stage}".strip()
        if len(stages) > 1 and step["flops_pct"]:
            text += f", with {percent(step['flops_pct'])} of the FLOPs"
        text += f", median {time(own_us)}"
        if step["unprofiled_step_us"]:
            text += f" ({time(step['step_us'])} under the profiler, {step['overhead_pct']:+.0f}%)"
        if step["tokens_per_second"]:
            text += f", {step['tokens_per_second']:,.0f} tokens/s"
        if step["stage"] == "decode" and step["bandwidth_pct"]:
            text += f", at least {percent(step['bandwidth_pct'])} of the memory's bandwidth"
        yield Line(text, "Steps")


def _mfu(step: TypicalStep, causal_attention: bool) -> str:
    if step["mfu_pct"] is None:
        return f"withheld: {step['mfu_withheld']}"
    share = f"{step['mfu_bound'] or ''} {significant(step['mfu_pct'])}%".strip()
    text = f"{share}: that rate over the {step['mfu_peak']} peak, {flop_rate(step['mfu_peak_tflops'] or 0)}"
    if (step["hfu_pct"] or 0) > _HFU_APART * step["mfu_pct"]:
        text += f"; HFU, with recomputation and other work, {significant(step['hfu_pct'] or 0)}%"
    return text + _WHY_BOUND.get(step["mfu_bound"], "") + f"; {step['mfu_convention']}" * causal_attention


def _job(job: JobRecord) -> str:
    text = f"{job['ranks']} of {job['world_size'] or 'unknown'} ranks"
    if job["awaited"]:
        text += f"; the others wait for rank {job['slowest_rank']}, for {time(job['wait_us'] or 0)} in all (median)"
    elif job["slowest_over_median"]:
        text += f"; rank {job['slowest_rank']} computes longest, {job['slowest_over_median']:.2f}x the median"
    if job["exposed_communication_us"]:
        text += f"; {time(job['exposed_communication_us'])} of communication is not hidden (median)"
    return text
