"""Small programs on the CPU, against arithmetic by hand and against brute force."""

import threading
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from support import flops_by, run_json, script, total_flops
from torch import nn, randn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchflops
from torchflops.analysis.formulas.attention import attended_pairs

A, B, PRODUCT = randn(8, 16), randn(16, 32), 2 * 8 * 16 * 32
AS, BS = randn(3, 8, 16), randn(3, 16, 32)
SQUARE = randn(12, 12, dtype=torch.float64)
SPD = SQUARE @ SQUARE.T + torch.eye(12)
Q, K, V = (randn(2, 4, 16, 8, requires_grad=True) for _ in range(3))
PAIR = 4 * 2 * 4 * 8
attention = F.scaled_dot_product_attention


def in_a_thread():
    thread = threading.Thread(target=lambda: A @ B)
    thread.start()
    thread.join()


def faked():
    with FakeTensorMode():
        randn(8, 16) @ randn(16, 32)
        F.conv2d(randn(1, 2, 5, 5), randn(3, 2, 3, 3))


def under_a_dispatch_mode():
    with FlopCounterMode(display=False):
        A @ B


def failing():
    with suppress(RuntimeError):
        torch.mm(A, A)
    with suppress(RuntimeError):
        torch.mm(A, B.double())


CASES = {
    "bmm": (3 * PRODUCT, lambda: AS @ BS),
    "baddbmm_": (3 * PRODUCT, lambda: randn(3, 8, 32).baddbmm_(AS, BS)),
    "addbmm": (3 * PRODUCT, lambda: torch.addbmm(randn(8, 32), AS, BS)),
    "addmm with out=": (PRODUCT, lambda: torch.addmm(randn(32), A, B, out=torch.empty(8, 32))),
    "fused activation": (PRODUCT, lambda: torch._addmm_activation(randn(32), A, B)),
    "mv, dot and vdot": (
        2 * 8 * 16 + 2 * 16 + 8 * 16,
        lambda: (A @ A[0], A[0] @ A[0], torch.vdot(A[0].cfloat(), A[0].cfloat())),
    ),
    "int8": (2 * 32 * 16 * 8, lambda: torch._int_mm(B.T.to(torch.int8), A.T.to(torch.int8))),
    "einsum": (3 * PRODUCT, lambda: torch.einsum("bmk,kn->bnm", AS, B)),
    "autocast": (PRODUCT, torch.autocast("cpu", torch.bfloat16)(lambda: torch.mm(A, B))),
    "vmap of a convolution": (
        3 * 2 * 9 * 18,
        lambda: torch.vmap(F.conv2d, (0, None))(randn(3, 1, 2, 5, 5), randn(1, 2, 3, 3)),
    ),
    "another thread": (PRODUCT, in_a_thread),
    "a dispatch mode": (PRODUCT, under_a_dispatch_mode),
    "meta": (0, lambda: A.to("meta") @ B.to("meta")),
    "fake": (0, faked),
    "a call that raises": (0, failing),
    "float64 convolution on pool threads": (
        2 * 64 * 64 * 36,
        lambda: F.conv2d(randn(64, 2, 10, 10).double(), randn(2, 2, 3, 3).double()),
    ),
    "causal with unequal lengths": (PAIR * 10, lambda: attention(Q[:, :, :4], K, V, is_causal=True)),
    "grouped-query backward": (
        PAIR * 256 * (6 if torch.__version__ < "2.9" else 7) // 2,  # only fused attention repeats its scores
        lambda: attention(Q, K[:, :2], V[:, :2], enable_gqa=True).sum().backward(),
    ),
    "two-layer bidirectional LSTM, with backward": (
        3 * 2 * 10 * 2 * 64 * ((8 + 16) + (32 + 16)),
        lambda: nn.LSTM(8, 16, 2, bidirectional=True)(randn(5, 2, 8))[0].sum().backward(),
    ),
    "GRU": (2 * 10 * 48 * (8 + 16), lambda: nn.GRU(8, 16)(randn(5, 2, 8))),
    "Cholesky": (12**3 // 3, lambda: torch.linalg.cholesky(SPD)),
    "batched LU": (5 * 2 * 12**3 // 3, lambda: torch.linalg.lu_factor(SQUARE.expand(5, 12, 12))),
    "QR": (8 * 12**3 // 3, lambda: torch.linalg.qr(SQUARE)),
    "geqrf": (4 * 12**3 // 3, lambda: torch.geqrf(SQUARE)),
    "an inverse into a placeholder": (2 * 12**3, lambda: torch.linalg.inv(SQUARE, out=SQUARE.new_empty(0))),
    "an FFT into a placeholder": (5 * 8 * 16 * 2, lambda: torch.fft.rfft(A, out=torch.empty(0, dtype=torch.cfloat))),
    "QR without Q": (4 * 12**3 // 3, lambda: torch.linalg.qr(SQUARE, mode="r")),
    # Factoring 12 x 3 or 3 x 12 takes 198. Forming 3 columns of 12 takes 198, all of them 1,332, and 3 of 3 takes 36.
    "tall QR": (198 + 198, lambda: torch.linalg.qr(SQUARE[:, :3])),
    "tall QR without Q": (198, lambda: torch.linalg.qr(SQUARE[:, :3], mode="r")),
    "tall QR with all of Q": (198 + 1332, lambda: torch.linalg.qr(SQUARE[:, :3], mode="complete")),
    "tall QR into rows": (198 + 198, lambda: torch.linalg.qr(randn(12, 3), out=(randn(12, 3), randn(3, 3)))),
    "wide QR": (198 + 36, lambda: torch.linalg.qr(SQUARE[:3])),
    "wide QR without Q": (198, lambda: torch.linalg.qr(SQUARE[:3], mode="r")),
    "inverse": (2 * 12**3, lambda: torch.linalg.inv(SQUARE)),
    "solve": (2 * 12**3 // 3 + 2 * 144 * 3, lambda: torch.linalg.solve(SQUARE, SQUARE[:, :3])),
    "solve for a vector": (2 * 12**3 // 3 + 2 * 144, lambda: torch.linalg.solve(SQUARE, SQUARE[0])),
    "triangular solve from the right": (
        144 * 3,
        lambda: torch.linalg.solve_triangular(SPD, SQUARE[:3], upper=True, left=False),
    ),
    "complex FFT in two dimensions": (3 * 5 * 128 * 7, lambda: torch.fft.fft2(AS.cfloat())),
    "real FFT and back": (5 * 8 * 16 * 4, lambda: torch.fft.irfft(torch.fft.rfft(A))),
}


@pytest.mark.parametrize("case", CASES)
def test_flops(case, recorded):
    flops, program = CASES[case]
    assert total_flops(recorded(program)) == flops


@pytest.mark.parametrize("case", [case for case in CASES if case != "another thread"])  # torch does not follow that
def test_a_stock_export_tells_what_ran(case):
    flops, program = CASES[case]
    with torch.profiler.profile(record_shapes=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        program()
        A @ B
    profile.export_chrome_trace("stock.json")
    assert total_flops(torchflops.analyze("stock.json")) == flops + PRODUCT


@pytest.mark.parametrize("alpha, beta, times_mn", [(1, 0, 0), (1, 1, 1), (2, 0, 1), (2, 0.5, 3)])
def test_epilogue(alpha, beta, times_mn, recorded):
    row = recorded(lambda: torch.addmm(randn(8, 32), A, B, alpha=alpha, beta=beta)).by("op").query("flops > 0")
    assert row[["flops", "epilogue_flops", "profiler_flops"]].values.tolist() == [[PRODUCT, times_mn * 8 * 32, PRODUCT]]


@pytest.mark.parametrize(
    "program, basis, flops",
    [
        (lambda: torch.linalg.svd(SQUARE), "unknown", None),
        (lambda: A.to_sparse() @ B, "unknown", None),
        (lambda: (torch.linalg.eigh(SPD), A @ B), "unknown", PRODUCT),
        (lambda: (torch.linalg.cholesky(SPD), A @ B), "conventional", 576 + PRODUCT),
    ],
)
def test_sums_keep_the_weakest_basis(program, basis, flops, recorded):
    totals = recorded(program).summary["totals"]
    assert (totals["flops_basis"], totals["flops"]) == (basis, flops)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_forwards_are_recomputed_work(reentrant, recorded):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU()), randn(8, 16, requires_grad=True)
    row = (
        recorded(lambda: checkpoint(model, x, use_reentrant=reentrant).sum().backward())
        .by("module")
        .set_index("module")
        .loc["0"]
    )
    assert (row.flops, row.recomputed_flops) == (4 * PRODUCT, PRODUCT)


def test_a_second_derivative_is_not_recomputed_work(recorded):
    model, x = nn.Linear(16, 32), randn(8, 16, requires_grad=True)
    report = recorded(lambda: torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].sum().backward())
    assert report.by("op").recomputed_flops.sum() == 0


sizes = st.integers(1, 3)


@given(st.data(), sizes, sizes, sizes, st.booleans(), st.booleans())
def test_convolutions_agree_with_counting_every_tap(tmp_path, data, rank, groups, batch, transposed, input_gradient):
    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(
        2 * groups, 3 * groups, per_axis(1, 3), per_axis(1, 2), per_axis(0, 1), groups=groups, dilation=per_axis(1, 2)
    )
    x = randn(batch, 2 * groups, *per_axis(5, 7), requires_grad=input_gradient)
    with torchflops.record(tmp_path / "run.parquet", overwrite=True):
        (y := layer(x)).sum().backward()
    taps = sum(
        layer.weight[channel].numel()
        for image in (x if transposed else y)
        for channel, plane in enumerate(image)
        for _ in plane.flatten()
    )
    assert total_flops(torchflops.analyze(tmp_path / "run.parquet")) == 2 * taps * (2 + input_gradient)


limits = st.none() | st.integers(0, 12)


@given(st.integers(0, 12), st.integers(0, 12), st.integers(-12, 12), limits, limits)
def test_attended_pairs_agree_with_a_mask(queries, keys, diagonal, left, right):
    assume(queries or keys)
    distances = [key - query - diagonal for query in range(queries) for key in range(keys)]
    seen = sum((left is None or each >= -left) and (right is None or each <= right) for each in distances)
    assert attended_pairs(queries, keys, diagonal, left, right) == seen


# Never freed: torch 2.11 goes on listing a freed library's operators, and Inductor then fails to load.
FLASH_ATTN = torch.library.Library("flash_attn", "FRAGMENT")


def test_flash_attn_packages_operators(recorded):
    """The package needs a GPU build, so operators with its schemas stand in: only their arguments are read."""
    window = "float dropout_p, float softmax_scale, bool causal, int window_size_left, int window_size_right"
    schemas = {
        "_flash_attn_forward": f"Tensor q, Tensor k, Tensor v, {window}",
        "_flash_attn_varlen_forward": (
            f"Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor cu_k, int max_q, int max_k, {window}"
        ),
    }
    for name, arguments in schemas.items():
        FLASH_ATTN.define(f"{name}({arguments}) -> ()")
        FLASH_ATTN.impl(name, lambda *_: None, "CPU")
    q, k, packed, starts = randn(2, 4, 3, 8), randn(2, 16, 1, 8), randn(10, 3, 8), torch.tensor([0, 4, 10])

    def work():
        torch.ops.flash_attn._flash_attn_forward(q, k, k, 0, 1, True, 2, -1)
        torch.ops.flash_attn._flash_attn_varlen_forward(
            packed, packed, packed, starts, starts, 6, 6, 0, 1, True, -1, -1
        )

    rows = recorded(work).by("launch")
    assert rows[["flops", "flops_basis"]].values.tolist() == [
        [4 * 8 * (2 * 3) * (4 * 3), "exact"],
        [4 * 8 * 3 * 2 * 21, "upper_bound"],
    ]


def test_a_region_replaces_what_is_inside_it(recorded):
    def work():
        with torchflops.region('n-body "1" \\ é', flops=20e6, bytes=64, precision="fp64"):
            A @ B

    row = recorded(work).by("launch").iloc[0]
    assert row[["op", "flops", "flops_basis", "precision", "bytes"]].tolist() == [
        'n-body "1" \\ é',
        20_000_000,
        "declared",
        "fp64",
        64,
    ]


def test_totals_past_64_bits_do_not_wrap(recorded):
    def work():
        for flops in (2**62 + 1, 2**62 + 1, 2**70):
            with torchflops.region("vast", flops=flops):
                pass

    assert flops_by(recorded(work), "op") == {"vast": 2**63 + 2 + 2**70}
    assert run_json("analyze", "run.parquet", "--by", "op")[0]["flops"] == 2**63 + 2 + 2**70


@pytest.mark.parametrize(
    "wrong", [{"flops": -1}, {"flops": float("nan")}, {"flops": "9"}, {"precision": "fp7"}, {"unit": "gpu"}]
)
def test_a_bad_region_is_refused(wrong):
    with pytest.raises(torchflops.TorchflopsError, match=next(iter(wrong))), torchflops.region("bad", **wrong):
        pass


def test_a_custom_operator_is_unknown_until_it_has_a_formula(recorded):
    @torch.library.custom_op("tests::pairs", mutates_args=())
    def pairs(x: torch.Tensor, rounds: int) -> torch.Tensor:
        return x.clone()

    assert recorded(lambda: pairs(A, 3)).summary["coverage"]["uncounted"][0]["reason"] == "unknown operator"
    formulas = script("""
        import torchflops
        torchflops.register_formula("tests::pairs", lambda x, rounds: rounds * x.shape[0] ** 2)
    """)
    assert run_json("analyze", "run.parquet", "--formulas", formulas)["totals"]["flops"] == 3 * 64
    torchflops.register_formula(pairs)(lambda x, rounds: 1.0 * x.numel)
    assert total_flops(torchflops.analyze("run.parquet")) == 128
    torchflops.register_formula(torch.ops.tests.pairs.default, lambda x, rounds: 1 / 0)
    with pytest.raises(torchflops.TorchflopsError, match=r"formula for tests::pairs failed.*ZeroDivisionError"):
        torchflops.analyze("run.parquet")
