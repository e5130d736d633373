"""Kernels that only move memory: those that could go, and those that could be quicker."""

import re
from collections.abc import Iterator

import numpy as np

from torchflops.analysis.devices.kernels import short_name
from torchflops.analysis.join.chains import is_eager_memory_work
from torchflops.analysis.join.tables import Construct, Ledger
from torchflops.analysis.metrics.ledger import summed
from torchflops.analysis.reports.findings.finding import Circumstances, Finding, took

# Shares of the rated bandwidth that such kernels reach on an H100 or H200.
_FUSED_LOSS, _FUSED_OPTIMIZER, _PLAIN_ELEMENTWISE, _COMPILED_OTHER = 0.45, 0.68, 0.85, 0.55
_FAR_BELOW, _LONG_NS = 0.35, 30_000  # a shorter kernel is mostly its start and its end
_AT_RANDOM = re.compile(r"index|gather|scatter|embedding|sort|topk|nll_loss|nonzero|normal|uniform|bernoulli")
_FUSABLE_OPTIMIZER = re.compile(r"Optimizer\.step#(Adam|AdamW|SGD)\.step")
_COPIES: dict[Construct | None, tuple[str, str]] = {
    "autocast": (
        "Autocast converts tensors again and again",
        "Keep the weights in 16 bits, as with model.to(torch.bfloat16). In training that costs the updates some "
        "accuracy; torch.compile keeps it, and fuses the activations' casts.",
    ),
    "cast": (
        "Tensors are converted between types",
        "Keep one type through these lines, or use an operator that widens inside its kernel, such as F.rms_norm.",
    ),
    None: (
        "Tensors are copied on the GPU",
        "Drop a .contiguous(), .clone() or .reshape() that the next operator does not need; products take transposed "
        "operands.",
    ),
}


def chains(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    if not len(rows := gpu[gpu.fusable_ns > 0]):
        return
    by_op = summed(rows, "op")
    most = [str(by_op.op.at(row)).removeprefix("aten::") for row in np.argsort(-by_op.duration_ns)[:3]]
    # Where the host sets the pace, the launches that go take their share of the idle time with them.
    removed = float((rows.launches * rows.fusable_ns / rows.duration_ns).sum() / gpu.launches.sum())
    waiting_ns = 0 if run.profiled or run.is_stalled else min(run.idle_ns or 0, float(gpu.launch_wait_ns.sum()))
    change = "model = torch.compile(model), which fuses them."
    if gpu.construct.isin("compiled code").any():
        change = "Wrap this code in torch.compile too; it runs outside the part that is compiled."
    elif 2 * rows.fusable_ns[rows.module.isin(None)].sum() > rows.fusable_ns.sum():
        change = "Wrap the function or the model that runs them in torch.compile, which fuses them."
    yield Finding(
        "unfused_chains",
        "Chains of small operators each pass over memory",
        f"{took(rows, run)}, most of it in {', '.join(most)}.",
        change,
        float(rows.fusable_ns.sum()) + removed * waiting_ns,
        rows,
        rows.fusable_ns,
    )


def casts(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    copying = is_eager_memory_work(gpu) & gpu.op.isin("aten::copy_") & gpu.math_attention.isin(None)
    for construct, (title, change) in _COPIES.items():
        if len(rows := gpu[copying & gpu.construct.isin(construct) & ~gpu.phase.isin("optimizer")]):
            yield Finding("casts_and_copies", title, f"{took(rows, run)}.", change, float(rows.duration_ns.sum()), rows)


def optimizer(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    names = gpu.labels.map(lambda path: next((each[1] for each in map(_FUSABLE_OPTIMIZER.match, path) if each), None))
    eager = gpu.phase.isin("optimizer") & gpu.op.test(lambda op: op and op.startswith("aten::") and "_fused" not in op)
    for name in filter(None, names.distinct().values):
        rows = gpu[eager & names.isin(name) & ~gpu.construct.isin("compiled code")]
        # Each of these reads and writes one tensor as large as the weights. Fused, SGD moves five and Adam seven.
        once, passes = ("mul_", 5) if name == "SGD" else ("sqrt", 7)
        if weights_ns := float(rows.streaming_ns[rows.op.isin(f"aten::{once}", f"aten::_foreach_{once}")].sum()) / 2:
            yield Finding(
                "unfused_optimizer",
                f"{name} is not fused",
                f"{took(rows, run)}.",
                f"torch.optim.{name}(..., fused=True)",
                float(rows.duration_ns.sum()) - passes * weights_ns / _FUSED_OPTIMIZER,
                rows,
            )


def loss(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    rows = gpu[gpu.construct.isin("loss") & gpu.kind.isin("kernel")]
    if (softmax := rows.op.isin("aten::_log_softmax") & (rows.streaming_ns > 0)).any():
        passes = 3 if rows.phase.isin("backward").any() else 1
        largest = np.argmax(rows.duration_ns * softmax)
        yield Finding(
            "unfused_loss",
            "The loss makes several passes over the logits",
            f"{took(rows, run)}, on logits of {rows.shape.at(int(largest))}.",
            "Compute the loss inside a function under torch.compile, which fuses it.",
            float(rows.duration_ns.sum() - passes * rows.streaming_ns[softmax].sum() / 2 / _FUSED_LOSS),
            rows,
        )


def below_bandwidth(gpu: Ledger, run: Circumstances) -> Iterator[Finding]:
    slow = (gpu.streaming_ns < _FAR_BELOW * gpu.duration_ns) & (gpu.duration_ns > _LONG_NS * gpu.launches)
    slow &= ~gpu.op.test(lambda op: op == "aten::copy_" or _AT_RANDOM.search(op or "")) & gpu.math_attention.isin(None)
    if not len(rows := gpu[slow & is_eager_memory_work(gpu)]):
        return
    # torch names a kernel so when an operand's strides rule out wide loads.
    strided = rows.kernel.test(lambda name: short_name(name).startswith("elementwise_kernel"))
    lost = rows.duration_ns - rows.streaming_ns / np.where(strided, _PLAIN_ELEMENTWISE, _COMPILED_OTHER)
    worst = int(np.argmax(lost))
    yield Finding(
        "below_bandwidth",
        "Memory-bound kernels run far below the bandwidth",
        f"{took(rows, run)} at {rows.streaming_ns.sum() / rows.duration_ns.sum():.0%} of it. The worst is "
        f"{rows.op.at(worst)} on {rows.shape.at(worst) or 'a list of tensors'}.",
        "Its operands lie in memory in different orders, or are strided: make them in one layout."
        if strided[worst]
        else "torch's own kernel suits this shape or layout badly; torch.compile writes one for it.",
        float(lost.sum()),
        rows,
        lost,
    )
