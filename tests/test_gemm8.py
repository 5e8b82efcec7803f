"""The small-M kernel for preshuffled 8-bit weights."""

import random

import pytest
import torch
from products import assert_close, laid_out

import wavefit as wf
from support import DTYPES


def check(device, kind, m, n, k, scaling="row", dtype=torch.bfloat16, order="n", add=False):
    a, scale_a = wf.quantize_8bit(torch.randn(m, k, device=device), kind, scaling=scaling)
    w = torch.randn(n, k, device=device) * (1 + torch.rand(n, 1, device=device))
    w, scale_w = wf.quantize_8bit(w, kind, scaling=scaling)
    out, bias = (
        laid_out((m, n), dtype, device, order),
        torch.randn(n, device=device) if add else None,
    )
    extra = out.view.normal_().double() + bias if add else 0
    wf.scaled_gemm(a, wf.preshuffle(w), scale_a, scale_w, bias, out=out.view, accumulate=add)
    a, w = a.double() * scale_a, (w.double() * scale_w).T
    assert_close(out.view, a @ w, (a.square() @ w.square()).sqrt(), extra)
    out.assert_guards_intact()


@pytest.mark.parametrize("kind", ["e4m3fn", "int8"])
def test_simulated(kind):
    with wf.simulate("sm_80", compute_units=2) as report:
        check("cpu", kind, 1, 48, 2304)
        check("cpu", kind, 8, 21, 272, "tensor", torch.float32, add=True)
        check("cpu", kind, 3, 33, 16, dtype=torch.float16, order="t", add=True)
    assert sum(name.startswith("gemm8") for name in report.kernels) == 3


@pytest.mark.gpu
def test_drawn_shapes():
    draws = random.Random(0)
    for _ in range(80):
        m, n, k = draws.randint(1, 8), draws.randint(1200, 9000), 16 * draws.randint(1, 900)
        kind = draws.choice(["e4m3fn", "int8"])
        assert wf.plan("scaled", (m, n, k), kind).kernel.startswith("gemm8")
        forms = [draws.choice(each) for each in (["row", "tensor"], DTYPES, "nt", [False, True])]
        check("cuda", kind, m, n, k, *forms)


def test_other_problems_keep_the_main_loops():
    def kernel(m=8, n=4096, arch="sm_90", **options):
        return wf.plan("scaled", (m, n, 4096), "fp8", arch=arch, **options).kernel

    assert kernel() == "gemm8_e4m3"
    others = kernel(m=9), kernel(n=512), kernel(batch_invariant=True), kernel(preshuffled=False)
    assert all(name.startswith("gemm_hopper") for name in (*others, kernel(scaling="128x128")))
