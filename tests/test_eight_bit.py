import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wavefit as wf
from support import DTYPES, Guarded, assert_same_bits, guarded_copy, running_on
from wavefit._library import check, lib
from wavefit._torch_arrays import TORCH

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
SCALINGS = ["tensor", "row", "1x128", "128x128"]
SIZES = st.integers(0, 20) | st.integers(100, 420) | st.sampled_from([128, 256, 400])
SHAPES = st.tuples(SIZES, SIZES) | st.tuples(st.integers(0, 3), st.integers(1, 140), SIZES)


def largest(dtype):
    return 127.0 if dtype == torch.int8 else torch.finfo(dtype).max


def saturated(values, dtype):
    values = values.cpu().clamp(-largest(dtype), largest(dtype))
    return (values.round() if dtype == torch.int8 else values).to(dtype)


def c_call(function, *arguments):
    check(function(*(TORCH.describe(x, "x") if torch.is_tensor(x) else x for x in arguments)))


@given(
    shape=SHAPES,
    source=st.sampled_from(DTYPES),
    dtype=st.sampled_from(FP8),
    scale=st.sampled_from([0.003, 1.0, 200.0]),
    offsets=st.tuples(*[st.sampled_from([0, 0, 0, 0, 1, 7])] * 3),
)
def test_a_cast_gives_both_layouts_and_the_largest_magnitude(
    place, shape, source, dtype, scale, offsets
):
    with running_on(place) as device:
        x = guarded_copy(torch.randn(shape, device=device).to(source), offset=offsets[0])
        y = Guarded(shape, dtype, device, offset=offsets[1])
        y_t = Guarded(x.mT.shape, dtype, device, offset=offsets[2])
        amax = Guarded((), torch.float32, device)
        c_call(
            lib.wavefit_cast_transpose,
            x,
            torch.tensor(scale, device=device),
            y.view,
            y_t.view,
            amax.view,
            None,
        )
    assert_same_bits(y.view, saturated(x.float() * scale, dtype))
    assert_same_bits(y_t.view, y.view.mT)
    assert amax.view.item() == (x.abs().max().item() if x.numel() else 0)
    for memory in (y, y_t, amax):
        memory.assert_guards_intact()


@pytest.mark.parametrize("dtype", FP8)
def test_every_16_bit_value_rounds_and_saturates_alike(place, dtype):
    with running_on(place) as device:
        for source in DTYPES[:2]:
            x = torch.arange(-(2**15), 2**15).to(torch.int16).view(source).view(256, 256)
            y, y_t, amax = wf.cast_transpose(x.to(device), 1.0, dtype)
            numbers = ~x.isnan()
            assert_same_bits(
                y.cpu().view(torch.uint8)[numbers],
                saturated(x.float(), dtype).view(torch.uint8)[numbers],
            )
            assert torch.equal(y.cpu().float().isnan(), ~numbers)
            assert_same_bits(y_t, y.mT)
            assert amax.isnan()


def test_values_past_the_largest_clamp_to_it(device):
    y, _, amax = wf.cast_transpose(
        torch.tensor([[448.0, 464, 465, -1000]], device=device), torch.ones(1), "fp8"
    )
    assert (y.float().tolist(), amax.item()) == ([[448, 448, 448, -448]], 1000)


def expected_scales(a, dtype, scaling):
    """The scales, and the same repeated for each element."""
    magnitudes = a.float().abs().cpu()
    if scaling == "tensor":
        amax = full = torch.cat([magnitudes.flatten(), torch.zeros(1)]).amax(0, keepdim=True)
    elif scaling == "row":
        amax = full = torch.nn.functional.pad(magnitudes, (0, 1)).amax(-1, keepdim=True)
    else:
        height, (rows, columns) = 128 if scaling == "128x128" else 1, a.shape[-2:]
        padded = torch.nn.functional.pad(magnitudes, (0, -columns % 128, 0, -rows % height))
        blocks = -(-rows // height), height, -(-columns // 128), 128
        amax = padded.reshape(*a.shape[:-2], *blocks).amax((-3, -1))
        full = amax.repeat_interleave(height, -2).repeat_interleave(128, -1)[..., :rows, :columns]
    return [torch.where(x == 0, 1, x / torch.full_like(x, largest(dtype))) for x in (amax, full)]


@given(
    shape=SHAPES | st.tuples(st.integers(1, 4), st.integers(1000, 9000)),
    source=st.sampled_from(DTYPES),
    dtype=st.sampled_from([*FP8, torch.int8]),
    scaling=st.sampled_from(SCALINGS),
    offsets=st.tuples(*[st.sampled_from([0, 0, 1, 7])] * 2),
)
def test_quantising_matches_the_reference(place, shape, source, dtype, scaling, offsets):
    with running_on(place) as device:
        a = guarded_copy(torch.randn(shape, device=device).to(source), offset=offsets[0])
        a8, scales = wf.quantize_8bit(a, dtype, scaling=scaling)
        if scaling != "tensor":  # again through C, into poisoned and unaligned memory
            out, out_scales = (
                Guarded(shape, dtype, device, offset=offsets[1]),
                Guarded(scales.shape, torch.float32, device),
            )
            c_call(
                lib.wavefit_quantize_8bit,
                a,
                SCALINGS.index(scaling) + 1,
                out.view,
                out_scales.view,
                None,
            )
            assert_same_bits(out.view, a8)
            assert_same_bits(out_scales.view, scales)
            out.assert_guards_intact()
            out_scales.assert_guards_intact()
    expected, full = expected_scales(a, dtype, scaling)
    assert_same_bits(scales, expected)
    assert_same_bits(a8, saturated(a.float().cpu() / full, dtype))


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32])
def test_rows_on_each_side_of_what_registers_hold(place, source):
    for length in (16, 512, 528, 1024, 1040, 4096, 4112, 8192, 8208):
        with running_on(place) as device:
            a = torch.randn(3, length, device=device)
            a[:, -1] = 9
            a = guarded_copy(a.to(source))
            a8, scales = wf.quantize_8bit(a, FP8[0], scaling="row")
        expected, full = expected_scales(a, FP8[0], "row")
        assert_same_bits(scales, expected)
        assert_same_bits(a8, saturated(a.float().cpu() / full, FP8[0]))


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtype", [FP8[0], FP8[3], torch.int8])
def test_zeros_give_zeros_and_a_finite_scale(device, scaling, dtype):
    a = torch.randn(256, 256, device=device)
    a[:128] = 0
    for x in (a, a * 0, a * 1e-44):
        a8, scales = wf.quantize_8bit(x, dtype, scaling=scaling)
        assert not a8.float()[:128].any()
        assert a8.float().isfinite().all()
        assert ((scales > 0) & scales.isfinite()).all()


def test_numpy_arrays_round_as_ml_dtypes_does():
    x = np.random.default_rng(0).standard_normal((40, 50), np.float32)
    y, y_t, amax = wf.cast_transpose(x.T, 2, ml_dtypes.float8_e5m2fnuz)
    assert np.array_equal(y_t, (2 * x).astype(ml_dtypes.float8_e5m2fnuz))
    assert (y.shape, amax) == ((50, 40), np.abs(x).max())
    assert wf.quantize_8bit(x, np.int8)[0].dtype == np.int8


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: wf.cast_transpose(x, 1, torch.int8), TypeError, "dtype is int8"),
        (lambda x: wf.cast_transpose(x.double(), 1, "fp8"), TypeError, "x is float64"),
        (lambda x: wf.cast_transpose(x[0], 1, "fp8"), ValueError, "needs at least 2 axes"),
        (lambda x: wf.cast_transpose(x, x, "fp8"), ValueError, "scale has shape"),
        (lambda x: wf.cast_transpose(x, x[0, 0].half(), "fp8"), TypeError, "scale is fp16"),
        (lambda x: wf.quantize_8bit(x, "bf16"), TypeError, "dtype is bfloat16"),
        (lambda x: wf.quantize_8bit(x, "fp8", scaling="column"), ValueError, "scaling is 'column'"),
        (
            lambda x: wf.quantize_8bit(x[0], "fp8", scaling="128x128"),
            ValueError,
            "needs at least 2 axes",
        ),
    ],
)
def test_a_bad_request_is_refused(call, error, cause):
    with pytest.raises(error, match=cause):
        call(torch.ones(4, 4))
