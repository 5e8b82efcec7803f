"""The plain functions, such as `wavefit.gemm`, never drop a gradient."""

import pytest
import torch
from operators import FP8, ends_on, grouped, normal, with_gradients
from torch.autograd import forward_ad

import wavefit as wf
from support import decode, random_weight, relative_error, run_python


def cases(device):
    """Each has a call, its inputs, and the same in PyTorch."""
    a, w, bias = normal(device, 24, 64), normal(device, 40, 64), normal(device, 40)
    q, experts = random_weight((40, 64), device), random_weight((3, 40, 64), device)
    w8, scale = wf.quantize_8bit(w, FP8)
    offs, stack = ends_on(device), normal(device, 3, 64, 40)
    return {
        "gemm": (wf.gemm, [a, w.T, bias], lambda a, b, bias: a @ b + bias),
        "gemm_list": (lambda a, w: wf.gemm_list([a], [w.T])[0], [a, w], lambda a, w: a @ w.T),
        "grouped": (lambda a, b, c: wf.grouped_gemm(a, b, offs, c), [a, stack, bias], grouped),
        "grouped_4bit": (
            lambda a, bias: wf.grouped_gemm(a, experts, offs, bias),
            [a, bias],
            lambda a, bias: grouped(a, decode(experts).mT.double(), bias),
        ),
        "gemm_4bit": (
            lambda a, bias: wf.gemm_4bit(a, q, bias=bias),
            [a, bias],
            lambda a, bias: a @ decode(q).T.double() + bias,
        ),
        "scaled_16bit": (wf.scaled_gemm, [a, w], lambda a, w: a @ w.T),
        "scaled_bias": (
            lambda bias: wf.scaled_gemm(w8, w8, scale, scale, bias),
            [bias],
            lambda bias: (w8.double() * scale) @ (w8.double() * scale).T + bias,
        ),
        "transpose": (wf.transpose, [stack], lambda x: x.mT),
    }


@pytest.mark.parametrize("name", cases("cpu"))
def test_a_function_gives_its_gradient(device, name):
    call, inputs, reference = cases(device)[name]
    found, expected = with_gradients(call, inputs), with_gradients(reference, inputs, torch.float64)
    assert max(map(relative_error, found, expected)) < 8e-3


@pytest.mark.parametrize("name", cases("cpu"))
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_is_refused_and_not_dropped(name):
    call, (first, *rest), _ = cases("cpu")[name]
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward"):
        call(forward_ad.make_dual(first, torch.ones_like(first)), *rest)


def test_out_is_refused_only_while_a_gradient_is_wanted():
    a, out = normal("cpu", 8, 8).requires_grad_(), torch.zeros(8, 8).bfloat16()
    with pytest.raises(ValueError, match="none is recorded with out"):
        wf.gemm(a, a, out=out)
    assert not out.any()
    with torch.no_grad():
        assert relative_error(wf.gemm(a, a, out=out), a.float() @ a.float()) < 8e-3


def test_a_backward_pass_through_rounding_to_8_bits_is_refused():
    x = normal("cpu", 8, 64).requires_grad_()
    x8, scale = wf.quantize_8bit(x * 2, FP8)
    y = x.sum() + wf.scaled_gemm(x8, x8, scale, scale).sum()
    with pytest.raises(ValueError, match="requires a gradient"):
        y.backward()


@pytest.mark.subprocess
def test_it_needs_no_import_of_wavefit_torch():
    code = """import torch, wavefit as wf
a, w = (torch.ones(4, 4, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
(a + wf.gemm(a, w)).sum().backward()
print(a.grad.unique().item(), w.grad.unique().item())"""
    assert run_python(code).stdout == "5.0 4.0\n"
