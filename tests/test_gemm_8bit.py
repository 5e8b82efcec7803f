"""wavefit_gemm_8bit, which quantises its input and then multiplies."""

import ctypes

import pytest
import torch
from operators import FP8, F, ends_on, normal

import wavefit as wf
from support import Guarded, assert_same_bits, running_on
from wavefit import _abi
from wavefit._library import check, lib
from wavefit._torch_arrays import TORCH

SCALINGS = {"tensor": "row", "row": "row", "128x128": "1x128"}
"""The weight's, and what the input then gets."""


def native_fp8(place):
    return torch.float8_e4m3fnuz if place == "gfx942" else FP8


def c_call(a, w8, scale_a, scale_b, out, workspace=None):
    """With an unaligned, guarded workspace of just the size that the query gives."""
    weight = _abi.scaled_weight(TORCH.describe(w8, "w"), 0, 0)
    a, *rest = (None if x is None else TORCH.describe(x, "x") for x in (a, scale_a, scale_b))
    operands, needed = (a, weight, *rest, None, TORCH.describe(out, "out")), ctypes.c_size_t()
    check(lib.wavefit_gemm_8bit_workspace(*operands, None, needed))
    guarded = Guarded((needed.value,), torch.uint8, out.device, offset=3)
    memory = guarded.view if workspace is None else workspace(guarded.view)
    options = _abi.workspace_options(0, (memory.data_ptr(), memory.nbytes))
    check(lib.wavefit_gemm_8bit(*operands, options))
    guarded.assert_guards_intact()
    return out


def under_static_scale(a, scale, dtype):
    scaled = a.float() / scale
    if dtype is torch.int8:
        return scaled.round().clamp(-127, 127).to(dtype)
    return scaled.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("int8", [False, True])
def test_it_gives_the_bits_of_its_two_steps(place, scaling, int8):
    dtype = torch.int8 if int8 else native_fp8(place)
    with running_on(place) as device:
        a = normal(device, 2, 3, 200, dtype=torch.float32 if int8 else torch.bfloat16)
        w8, scale_b = wf.quantize_8bit(normal(device, 24, 200), dtype, scaling=scaling)
        a8, scale_a = wf.quantize_8bit(a, dtype, scaling=SCALINGS[scaling])
        expected = wf.scaled_gemm(a8, w8, scale_a, scale_b)
        assert_same_bits(c_call(a, w8, None, scale_b, torch.empty_like(expected)), expected)


@pytest.mark.parametrize("k", [64, 77, 1040])  # in registers, ragged, and a workgroup to a row
@pytest.mark.parametrize(("int8", "shape"), [(False, ()), (False, (5, 1)), (True, (5,))])
def test_a_static_scale_saturates_and_spoils_only_a_row_that_is_not_finite(place, k, int8, shape):
    dtype = torch.int8 if int8 else native_fp8(place)
    with running_on(place) as device:
        a, static = normal(device, 5, k), 0.002 + 0.002 * torch.rand(shape, device=device)
        w8, scale_b = wf.quantize_8bit(normal(device, 24, k), dtype)
        column = static.reshape(-1, 1)
        expected = wf.scaled_gemm(under_static_scale(a, column, dtype), w8, column, scale_b)
        a[1, -1], a[3, 0] = torch.inf, torch.nan
        y = c_call(a, w8, static, scale_b, torch.empty_like(expected))
    assert_same_bits(y[::2], expected[::2])
    assert y[1::2].isnan().all()


def test_an_e5m2_weight_gets_an_e4m3_input(device):
    a = normal(device, 5, 64)
    w8, scale_b = wf.quantize_8bit(normal(device, 24, 64), "e5m2")
    a8, scale_a = wf.quantize_8bit(a, FP8)
    assert_same_bits(F.scaled_gemm(a, w8, None, scale_b), wf.scaled_gemm(a8, w8, scale_a, scale_b))


@pytest.mark.parametrize("static", [False, True])
def test_experts_give_the_bits_of_their_two_steps(device, static):
    a, offs = normal(device, 24, 200), ends_on(device)
    w8, scale_b = wf.quantize_8bit(normal(device, 3, 16, 200), FP8, scaling="128x128")
    a8, scale_a = wf.quantize_8bit(a, FP8, scaling="row" if static else "1x128")
    given = scale_a / 2 if static else None
    if static:
        a8, scale_a = under_static_scale(a, given, FP8), given
    expected = wf.grouped_gemm(a8, w8.mT, offs, scale_a=scale_a, scale_b=scale_b)
    assert_same_bits(F.grouped_gemm(a, w8.mT, offs, scale_a=given, scale_b=scale_b), expected)


@pytest.mark.parametrize(
    ("name", "change", "error", "cause"),
    [
        ("a", lambda x: x.to(FP8), TypeError, "a is e4m3fn, but must be bf16"),
        ("a", lambda x: x.t().contiguous().t(), ValueError, "a has .* must be contiguous"),
        ("a", lambda x: x[0, 0], ValueError, r"a has shape \[\]"),
        ("a", lambda x: x[:, :32].clone(), ValueError, "must end in K = 64"),
        ("w8", lambda x: x.bfloat16(), TypeError, "the weight is bf16, but must be an FP8"),
        ("scale_a", lambda _: torch.ones(4, 2), ValueError, r"scale_a has shape \[4, 2\]"),
        ("scale_a", lambda _: torch.ones(1).half(), TypeError, "scale_a is fp16"),
        ("scale_a", lambda _: torch.ones(8)[::2], ValueError, "scale_a .* must be contiguous"),
        ("scale_b", lambda _: None, ValueError, "scale_b is missing"),
        ("workspace", lambda _: lambda x: x[:-1], ValueError, "workspace has .* this call needs"),
    ],
)
def test_a_bad_argument_is_refused(name, change, error, cause):
    w8, scale_b = wf.quantize_8bit(normal("cpu", 8, 64), FP8)
    out = torch.zeros(4, 8)
    given = {"a": normal("cpu", 4, 64), "w8": w8, "scale_a": None, "scale_b": scale_b}
    with pytest.raises(error, match=cause):
        c_call(**given | {name: change(given.get(name))}, out=out)
    assert not out.any()


@pytest.mark.parametrize("name", ["a", "w8", "scale_a", "scale_b", "out"])
def test_a_workspace_that_overlaps_an_operand_is_refused_before_it_is_written(name):
    w8, scale_b = wf.quantize_8bit(normal("cpu", 8, 64), FP8)
    given = {"a": normal("cpu", 4, 64), "w8": w8, "scale_a": torch.ones(1), "scale_b": scale_b}
    given["out"] = torch.zeros(4, 8)
    memory = torch.zeros(4096, dtype=torch.uint8)
    x = given[name]
    given[name] = memory[256 : 256 + x.nbytes].view(x.dtype).view(x.shape).copy_(x)
    before = memory.clone()
    with pytest.raises(ValueError, match="workspace overlaps"):
        c_call(**given, workspace=lambda _: memory)
    assert torch.equal(memory, before)
