"""An operator's event does not show that it ran, and a zero needs proof."""

import pytest
import torch
import torch.nn.functional as F
from support import GEMMS, loaded, saved, total_flops
from torch import func, nn, randn
from torch.ao.quantization import quantize_dynamic
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchflops
from torchflops.analysis.formulas.classes import listed_name, operator_classes
from torchflops.analysis.formulas.registry import UNMODELLED, Formulas

aten = torch.ops.aten
A, B, PRODUCT = randn(8, 16), randn(16, 32), 2 * 8 * 16 * 32
IMAGES, FILTERS, CONVOLUTION = randn(2, 3, 6, 6), randn(4, 3, 3, 3), 2 * (2 * 4 * 4) * (4 * 3 * 9)


def weight(*shape, dtype=torch.float32):
    return randn(*shape, dtype=dtype, requires_grad=True)


# An input's shape, and an operator that saves that input for its backward pass.
LAYERS = {
    "mm": ((8, 16), lambda x: x @ weight(16, 32)),
    "bf16 linear": ((8, 16), lambda x: F.linear(x.bfloat16(), weight(32, 16, dtype=torch.bfloat16))),
    "small bmm": ((2, 2, 3), lambda x: x @ weight(2, 3, 2)),
    "large bmm": ((2, 32, 32), lambda x: x @ weight(2, 32, 32)),
    "mv": ((8, 16), lambda x: x @ weight(16)),
    "addmv": ((8, 16), lambda x: torch.addmv(weight(8), x, weight(16), beta=0)),
    "dot": ((16,), lambda x: x @ weight(16)),
    "convolution": ((2, 3, 6, 6), lambda x: F.conv2d(x, weight(4, 3, 3, 3))),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_checkpoint_repeats_all_but_its_last_product(layer, recorded):
    shape, forward = LAYERS[layer]

    def flops(run):
        return total_flops(recorded(lambda: run(weight(*shape)).sum().backward()))

    once, plain = total_flops(recorded(lambda: forward(weight(*shape)))), flops(forward)
    assert flops(lambda x: checkpoint(lambda t: forward(t.sin()), x, use_reentrant=False)) == plain
    for reentrant in (False, True):
        assert flops(lambda x, r=reentrant: checkpoint(lambda t: forward(t).sin(), x, use_reentrant=r)) == plain + once


@pytest.mark.parametrize("kept, repeats", [(aten.mm.default, 0), (aten.bmm.default, 1)])
def test_a_selective_checkpoint_looks_up_what_it_kept(kept, repeats, recorded):
    options = {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts([kept])}
    report = recorded(lambda: checkpoint(lambda t: (t @ B).sin(), weight(8, 16), **options).sum().backward())
    assert total_flops(report) == (2 + repeats) * PRODUCT


def dual(operator, *primals):
    with forward_ad.dual_level():
        operator(*(forward_ad.make_dual(each, torch.ones_like(each)) for each in primals))


TRANSFORMED = {
    "grad": (2 * PRODUCT, lambda: func.grad(lambda t: (t @ B).tanh().sum())(A)),
    "grad of a convolution": (2 * CONVOLUTION, lambda: func.grad(lambda w: F.conv2d(IMAGES, w).sum())(FILTERS)),
    "vmap": (3 * PRODUCT, lambda: func.vmap(torch.mm)(randn(3, 8, 16), randn(3, 16, 32))),
    "vmap of grad": (6 * PRODUCT, lambda: func.vmap(func.grad(lambda t: (t @ B).tanh().sum()))(randn(3, 8, 16))),
    "jvp": (3 * PRODUCT, lambda: func.jvp(torch.mm, (A, B), (A, B))),
    "dual mm": (3 * PRODUCT, lambda: dual(torch.mm, A, B)),
    "dual convolution": (3 * CONVOLUTION, lambda: dual(F.conv2d, IMAGES, FILTERS)),
    "cdist": (3 * 8 * 32 * 16, lambda: torch.cdist(A, B.T, p=1)),
    "pdist": (3 * 28 * 16, lambda: F.pdist(A)),
}


@pytest.mark.parametrize("case", TRANSFORMED)
def test_flops(case, recorded):
    flops, work = TRANSFORMED[case]
    work()
    assert total_flops(recorded(work)) == flops


@pytest.mark.filterwarnings("ignore")
def test_operators_with_packed_or_onednn_weights(recorded):
    packed = torch.fbgemm_pack_gemm_matrix_fp16(B.T.contiguous())
    assert total_flops(recorded(lambda: torch.fbgemm_linear_fp16_weight(A, packed, randn(32)))) == PRODUCT
    x, w = A.to_mkldnn().requires_grad_(), weight(32, 16)
    assert total_flops(recorded(lambda: F.linear(x, w).to_dense().sum().backward())) == 3 * PRODUCT


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["int8 GRU", "smm"])
def test_arithmetic_without_a_formula_is_unknown_and_no_zero(case, recorded):
    gru = quantize_dynamic(nn.Sequential(nn.GRU(8, 16)), {nn.GRU})
    totals = recorded(lambda: gru(randn(5, 2, 8)) if case == "int8 GRU" else torch.smm(A.to_sparse(), B)).summary[
        "totals"
    ]
    assert (totals["flops"], totals["flops_basis"]) == (None, "unknown")


def test_somebody_has_classed_every_operator_of_this_torch():
    names = {
        name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if torch._C._dispatch_has_kernel(name)
    }
    without_formula = {listed_name(name) for name in names if Formulas({}).get(name) is UNMODELLED}
    assert sorted(without_formula - operator_classes()["unmodelled"]) == []


def test_an_operator_that_nobody_has_classed_is_unknown():
    document = loaded(GEMMS)
    for event in document["traceEvents"]:
        event["name"] = event["name"].replace("aten::_int_mm", "aten::_of_a_later_torch")
    assert torchflops.analyze(saved(document)).summary["coverage"]["uncounted"][0]["reason"] == "unknown operator"


def test_a_kernel_without_times_spoils_no_rate():
    document, whole = loaded(GEMMS), torchflops.analyze(GEMMS)
    next(event for event in document["traceEvents"] if "nvjet_sm90_tst" in event["name"]).update(ts=0, dur=0)
    report = torchflops.analyze(saved(document))
    rates = [each.by("precision").set_index("precision").tflops["bf16"] for each in (report, whole)]
    assert rates[0] == pytest.approx(rates[1], rel=0.05) and report.summary["totals"]["flops_basis"] == "unknown"
    assert report.by("step").mfu_pct.isna().sum() == 1 and report.by("step").step_us.max() < 1e6


def test_shapes_as_early_2021_spelled_them():
    document = loaded(GEMMS)
    for arguments in (event.get("args", {}) for event in document["traceEvents"]):
        if "Input Dims" in arguments:
            arguments["Input dims"] = arguments.pop("Input Dims")
    assert total_flops(torchflops.analyze(saved(document))) == total_flops(torchflops.analyze(GEMMS))
