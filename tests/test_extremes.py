"""Numbers at the edges of their formats."""

import pytest
import torch
from products import offsets
from tiny_models import logits, tiny_model

import wavefit as wf
from support import decode, relative_error, running_on


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("size", [1e-41, 1e-38, 1e37])
def test_weights_at_the_ends_of_fp32_are_quantised_as_any_others(place, size, nested):
    w = torch.randn(8, 256)
    with running_on(place) as device:
        q = wf.quantize_4bit((w * size).to(device), nested=nested)
        found = wf.dequantize_4bit(q)
    assert relative_error(found.cpu().double() / size, w) < 0.1


@pytest.mark.parametrize("size", [1e-41, 1e-37])
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_so_are_they_in_8_bits(place, size, dtype):
    w = torch.randn(8, 256)
    with running_on(place) as device:
        w8, scale = wf.quantize_8bit((w * size).to(device), dtype)
    assert relative_error(w8.cpu().double() * scale.cpu().double() / size, w) < 0.04


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_keeps_subnormal_inputs_and_the_threads_mode(m, dtype):
    a, q = (torch.randn(m, 256) * 2e-39).to(dtype), wf.quantize_4bit(torch.randn(32, 256) * 1e3)
    assert relative_error(wf.gemm_4bit(a, q), a.double() @ decode(q).double().T) < 4e-3
    assert torch.tensor(1e-39) * 0.5 > 0


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_value_that_is_not_finite_spoils_only_its_block(place, value):
    w = torch.randn(300, 128)
    broken = w.clone()
    broken[7, 70] = value
    with running_on(place) as device:
        found = wf.dequantize_4bit(wf.quantize_4bit(broken.to(device))).cpu()
    assert not found[7, 70].isfinite()
    found[7, 64:] = w[7, 64:]
    assert relative_error(found, w) < 0.1


@pytest.mark.parametrize("m", [1, 16, 256])
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(("weight", "inputs"), [(1e5, 1e-4), (1e-8, 1e3)])
def test_fp16_inputs_may_meet_a_weight_that_fp16_cannot_hold(place, m, transpose, weight, inputs):
    with running_on(place) as device:
        q = wf.quantize_4bit(torch.rand(128, 128, device=device) * weight)
        a = (torch.rand(m, 128, device=device) * inputs).half()
        y = wf.gemm_4bit(a, q, transpose=transpose)
    w = decode(q).double()
    assert relative_error(y, a.double() @ (w.T if transpose else w)) < 6e-4


@pytest.mark.parametrize("rows", [6, 100])
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "weight", "limit"), [(torch.float16, 1e5, 6e-4), (torch.float32, 1, 1e-6)]
)
def test_so_may_experts_and_fp32_inputs_stay_in_fp32(place, rows, accumulate, dtype, weight, limit):
    with running_on(place) as device:
        q = wf.quantize_4bit(torch.rand(2, 40, 128, device=device) * weight)
        a = (torch.rand(rows, 128, device=device) * 10 / weight).to(dtype)
        out = torch.full((rows, 40), 100, dtype=dtype, device=device)
        wf.grouped_gemm(a, q, offsets([2, rows], device), out=out, accumulate=accumulate)
    w = decode(q).double()
    expected = torch.cat([a[:2].double() @ w[0].T, a[2:].double() @ w[1].T])
    assert relative_error(out, expected + 100 * accumulate) < limit


def test_an_fp32_models_experts_are_multiplied_in_fp32(device):
    model = wf.torch.convert(tiny_model("mixtral", torch.float32).to(device))
    found = logits(model)
    model.dequantize().set_experts_implementation("eager")
    assert relative_error(found, logits(model)) < 1e-5
