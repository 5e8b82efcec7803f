"""RMSNorm and SwiGLU."""

import numpy as np
import pytest
import torch
from products import operand

import wavefit as wf
from support import DTYPES, assert_same_bits, running_on

# One warp, the registers' two rounds, the rounds that read again, and each with a ragged end.
COLUMNS = [1, 8, 63, 576, 4097, 8200, 16392]


def assert_rounded(found, exact):
    info = torch.finfo(found.dtype)
    allowed = exact.abs() * (0.5 * info.eps + 2e-6) + info.tiny * info.eps
    assert found.shape == exact.shape
    assert ((found.double() - exact).abs() <= allowed).all()


def exact_norm(x, weight, eps):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.double()


@pytest.mark.parametrize("dtype", DTYPES)
def test_both_are_rounded_once_and_quantise_as_quantize_8bit_does(place, dtype):
    with running_on(place) as device:
        for index, columns in enumerate(COLUMNS):
            fit = ["padded", "tight", "shifted", "spaced"][index % 4 if columns != 16392 else 0]
            x, up = (operand((2, columns), dtype, device, fit=fit).mul_(3) for _ in "xu")
            weight = torch.randn(columns, device=device).to(dtype)
            calls = {
                wf.rms_norm: ((x, weight, 0.25), exact_norm(x, weight, 0.25)),
                wf.swiglu: ((x, up), torch.nn.functional.silu(x.double()) * up.double()),
            }
            for function, (arguments, exact) in calls.items():
                y = function(*arguments, prefetch=up)
                assert_rounded(y, exact)
                kind = ["e4m3fn", "int8", "e5m2", "e4m3fnuz"][index % 4]
                found, expected = function(*arguments, quantize=kind), wf.quantize_8bit(y, kind)
                for each, other in zip(found, expected, strict=True):
                    assert_same_bits(each, other)


def test_many_rows_and_leading_axes(device):
    both = torch.randn(3, 300, 2 * 1024, device=device).bfloat16()
    gate, up = both.chunk(2, -1)
    assert_rounded(wf.swiglu(gate, up), torch.nn.functional.silu(gate.double()) * up.double())
    assert_rounded(wf.rms_norm(gate, up[0, 0]), exact_norm(gate, up[0, 0], 1e-6))


def test_extreme_values_stay_in_their_row(place):
    with running_on(place) as device:
        x = torch.tensor([[-200.0] * 8, [200.0] * 8, [0.0] * 8, [torch.nan] + [1.0] * 7])
        ones = torch.ones(4, 8, device=device)
        y, norm = wf.swiglu(x.to(device), ones).cpu(), wf.rms_norm(x.to(device), ones[0]).cpu()
    assert y[:3, 0].tolist() == pytest.approx([0, 200, 0], abs=1e-4)
    assert y.isnan().sum() == 1
    assert norm[:3, 0].tolist() == pytest.approx([-1, 1, 0])
    assert norm[3].isnan().all()


def test_empty_operands(place):
    with running_on(place) as device:
        assert (
            wf.rms_norm(torch.ones(0, 8, device=device), torch.ones(8, device=device)).numel() == 0
        )
        empty = torch.ones(2, 0, device=device)
        assert wf.swiglu(empty, empty, quantize="int8")[1].tolist() == [[1.0], [1.0]]


def test_numpy_arrays():
    y = wf.rms_norm(np.full((2, 4), 3, "f"), np.arange(4, dtype="f"), 0)
    assert y.ravel().tolist() == pytest.approx([0, 1, 2, 3] * 2)


X = torch.ones(2, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: wf.rms_norm(X, X), ValueError, r"weight has shape \[2, 8\], but must have shape"),
        (lambda: wf.rms_norm(X, X[0].half()), TypeError, "weight is fp16, but must be fp32 like x"),
        (lambda: wf.rms_norm(X, X[0], -1), ValueError, "eps is -1"),
        (lambda: wf.rms_norm(X[0, 0], X[0]), ValueError, "needs a last axis"),
        (lambda: wf.swiglu(X, X[0]), ValueError, "up has shape"),
        (lambda: wf.swiglu(X, X, quantize="fp16"), TypeError, "quantize is float16"),
        (lambda: wf.swiglu(X, X.clone().requires_grad_()), ValueError, "up requires a gradient"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()
