"""Time in which the GPU computes nothing: it waits for the host, for copies, or for other ranks."""

from collections.abc import Iterator

import numpy as np

from torchflops.analysis.join.tables import Ledger
from torchflops.analysis.reports.findings.finding import Circumstances, Finding
from torchflops.analysis.reports.formatting import time
from torchflops.columns import Groups

_WORTH_TELLING = 0.25  # idle, or in collectives
_BETWEEN_KERNELS_NS = 1200  # even with a full queue
_FOR_A_WAIT = {
    "copy": "Copy with pin_memory=True and non_blocking=True, or keep the values on the GPU.",
    "ynchronize": "Remove it from the loop, or call it only every so many steps.",
    "linalg": "It checks its result on the host. Where torch has a form that ends in _ex, that one does not.",
    "": "Keep the value on the GPU, as with a running sum or torch.where, and read it only every so many steps.",
}


def copies(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    rows, compute_ns = gpu[gpu.is_host_copy], gpu.busy_ns[gpu.kind.isin("kernel")].sum()
    if rows.busy_ns.sum() > compute_ns / 2:
        pageable_ns = rows.duration_ns[rows.kernel.test(lambda name: "Pageable" in name)].sum()
        pin = "use pin_memory=True and " * bool(pageable_ns) or "use "
        yield Finding(
            "host_copies",
            "Copies between host and GPU "
            + ("outlast the compute" if rows.busy_ns.sum() > compute_ns else "hold up the compute"),
            f"They took {run.time(rows.busy_ns.sum())}{run.each_step} that no kernel hid, {run.time(pageable_ns)} "
            f"of it from or to pageable memory; kernels took {run.time(compute_ns)}.",
            f"Keep the tensors on the GPU, or {pin}.to(device, non_blocking=True) on a second stream."
            if run.uses_torch
            else "Keep the data on the GPU, or copy pinned memory with cudaMemcpyAsync on a second stream.",
            float(rows.busy_ns.sum()),
            rows,
        )


def communication(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    rows = gpu[gpu.category.isin("collectives")]
    if rows.busy_ns.sum() > _WORTH_TELLING * gpu.busy_ns.sum():
        first = "See sizes and waiting with --by collective."
        if run.awaited_rank is not None:
            first = f"The others wait for rank {run.awaited_rank}: see what delays it in its own file."
        yield Finding(
            "exposed_communication",
            "Compute does not hide the communication",
            f"Collectives ran alone for {run.time(rows.busy_ns.sum())} of their "
            f"{run.time(rows.duration_ns.sum())}{run.each_step}.",
            f"{first} Then overlap with async_op=True, or do more work between collectives.",
            float(rows.busy_ns.sum()),
            rows,
            rows.busy_ns,
        )


def host(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    """One cause of idle time is not told twice."""
    if not (run.idle_ns and gpu.busy_ns.sum()):
        return
    yield from (waits := list(_host_waits(gpu, run, run.idle_ns)))
    if 2 * sum(each.saving_ns for each in waits) < run.idle_ns:
        yield from _idle(gpu, run, run.idle_ns)


def _host_waits(gpu: Ledger, run: Circumstances, idle_ns: float) -> Iterator[Finding]:
    """Had it not waited, the host would have been so much further ahead. The profiler slows it, so it waits less."""
    waits = run.waits[run.waits.drains & (~run.waits.step.isin(None) if run.steps else True)]
    if not len(waits):
        return
    calls = Groups.of(waits.call.distinct())
    worst = waits.call.at(calls.first[np.argmax(calls.sum(waits.ahead_ns))])
    yield Finding(
        "host_wait",
        f"{worst} makes the GPU wait",
        f"The host waited for the GPU {run.count(len(waits), 'time')}{run.each_step}, for "
        f"{run.time(waits.ahead_ns.sum())}, and so had no work queued afterwards.",
        next(change for sign, change in _FOR_A_WAIT.items() if sign in worst),
        min(idle_ns - _BETWEEN_KERNELS_NS * int(gpu.launches.sum()), run.stretch * float(waits.ahead_ns.sum())),
        waits,
        waits.ahead_ns,
    )


def _idle(gpu: Ledger, run: Circumstances, idle_ns: float) -> Iterator[Finding]:
    busy_ns, launches = float(gpu.busy_ns.sum()), int(gpu.launches.sum())
    if (share := idle_ns / (busy_ns + idle_ns)) < _WORTH_TELLING:
        return
    title, fused_ns = f"The GPU is idle {share:.0%} of the time", 0.0
    waiting_ns = min(float(gpu.launch_wait_ns.sum()), idle_ns)
    if 2 * waiting_ns >= idle_ns if run.stalled_share is None else not run.is_stalled:
        title, blame = f"{title}: it is launch-bound", gpu.launch_wait_ns
        evidence = (
            f"{run.count(launches, 'launch', 'launches')}{run.each_step} averaged {time(busy_ns / launches / 1000)}, "
            f"with {time(waiting_ns / launches / 1000)} between them."
        )
        change, compiles = _for_fewer_launches(gpu, run)
        if compiles and (fused_ns := float(gpu.fusable_ns.sum())) > busy_ns / 20:
            evidence += f" The saving includes {run.time(fused_ns)} from fusing."
    else:
        blame = gpu.stall_ns
        evidence = f"The host kept it waiting for {run.time(idle_ns)}{run.each_step}, mostly in long stretches."
        change = "See what the host does meanwhile: start-up, waiting for requests, or its own arithmetic."
        if run.reads_a_dataset:
            change = "See what the host does meanwhile. If it loads data, give the DataLoader more workers."
            change += " Leave start-up out with --skip." * (not run.steps)
    overhead = " The profiler adds to that; `record` also times the steps around its window." * run.profiled
    yield Finding("idle", title, evidence + overhead, change, idle_ns + fused_ns, gpu, blame)


def _for_fewer_launches(gpu: Ledger, run: Circumstances) -> tuple[str, bool]:
    """The advice, and whether it compiles code that is now eager."""
    if 2 * gpu.replayed.sum() > gpu.launches.sum():
        return "Most kernels are already in a graph: use a larger batch, or capture the work around it too.", False
    if 2 * gpu.launches[gpu.construct.isin("compiled code")].sum() > gpu.launches.sum():
        return (
            'Give torch.compile mode="reduce-overhead", or use a larger batch.'
            if run.uses_cuda
            else "Use a larger batch.",
            False,
        )
    if 2 * gpu.launch_wait_ns[gpu.phase.isin("optimizer")].sum() > gpu.launch_wait_ns.sum():
        return "Most of it is in the optimizer: give it fused=True or foreach=True, or compile its step.", False
    mode = ', mode="reduce-overhead"' * run.uses_cuda
    return f"model = torch.compile(model{mode}), {'a CUDA graph, ' * run.uses_cuda}or a larger batch.", True
