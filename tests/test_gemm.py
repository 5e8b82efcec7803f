"""The dense product, on every place."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from products import FITS, HALVES, LAYOUTS, LIMITS, assert_matmul, check_gemm, is_simulated, operand

import wavefit as wf
from support import assert_same_bits, relative_error, running_on


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_leading_dimension(place, layout):
    small = is_simulated(place)
    with running_on(place) as device:
        for fit in FITS[1:3] if small else FITS:
            check_gemm(
                device, *(19, 21, 43) if small else (259, 131, 203), layout=layout, fits=[fit] * 3
            )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(128, 1024, 3), (1024, 128, 1), (128, 128, 133)])
def test_any_k_is_right(device, layout, shape):
    check_gemm(device, *shape, layout=layout, dtype=torch.float16)


def test_sizes_of_zero_and_one(place):
    with running_on(place) as device:
        for m, n, k in [(0, 5, 5), (5, 0, 5), (5, 3, 0), (1, 1, 1), (1, 9, 8), (9, 1, 8)]:
            check_gemm(device, m, n, k, bias_dtype=torch.float32)
        check_gemm(device, 5, 3, 0, accumulate=True)
        check_gemm(device, 5, 3, 8, batch=(0,))


@pytest.mark.parametrize("out_dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("out_order", "nt")
@pytest.mark.parametrize("k", [72, 4104])
def test_bias_and_accumulation_into_every_kind_of_output(device, out_dtype, out_order, k):
    for fit, bias_dtype in zip(FITS, itertools.cycle([torch.float32, *HALVES])):
        options = {"out_dtype": out_dtype, "out_order": out_order, "bias_dtype": bias_dtype}
        check_gemm(device, 136, 72, k, fits=["tight", "tight", fit], accumulate=True, **options)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "bias_shape"),
    [
        ((2, 3, 5, 16), (16, 7), (7,)),
        ((2, 3, 5, 16), (16, 7), (3, 1, 7)),
        ((5, 16), (3, 16, 7), (5, 1)),
        ((2, 1, 5, 9), (3, 9, 7), (2, 1, 1, 1)),
        ((2, 1, 3, 5, 8), (1, 2, 1, 8, 7), ()),
        ((4, 1, 16), (1, 16, 7), (4, 1, 7)),
        ((16,), (16, 7), (7,)),
        ((16,), (2, 16, 7), (2, 1)),
        ((2, 5, 16), (16,), (5,)),
        ((16,), (16,), ()),
    ],
)
def test_axes_broadcast_as_in_matmul(device, a_shape, b_shape, bias_shape):
    a, b, bias = (torch.randn(s, device=device).half() for s in (a_shape, b_shape, bias_shape))
    assert_matmul(wf.gemm(a, b, bias), a, b, bias.double())


def test_batches_whose_axes_do_not_join(place):
    with running_on(place) as device:
        # Attention's heads, where the second sequence starts off 16 bytes.
        memory = torch.randn(2, 2, 9 * 3 * 16 + 1, device=device).bfloat16()
        q, k = memory[..., :-1].unflatten(-1, (9, 3, 16)).transpose(2, 3)
        assert_matmul(wf.gemm(q, k.mT), q, k.mT)


def test_leading_axes_join_the_rows_of_one_launch():
    a, b = torch.randn(2, 3, 4, 16).half(), torch.randn(16, 8).half()
    with wf.simulate("gfx942") as report:
        wf.gemm(a, b)
    assert (len(report.kernels), report.workgroups) == (
        1,
        wf.plan("gemm", (24, 8, 16), arch="gfx942", layout="nn").workgroups,
    )


def test_operands_may_repeat_or_overlap_themselves(place):
    with running_on(place) as device:
        signal = torch.randn(200, device=device).half()
        windows, repeated = signal.unfold(0, 24, 8), signal[:24, None].expand(24, 5)
        assert_matmul(wf.gemm(windows, repeated), windows, repeated)
        assert_matmul(wf.gemm(repeated.t(), windows.t()), repeated.t(), windows.t())


def test_negative_strides(place):
    if place == "cuda":
        pytest.skip("PyTorch has no negative strides")
    a, b = (torch.randn(shape).half() for shape in [(2, 9, 16), (16, 8)])
    out = np.empty((2, 9, 8), np.float16)
    with running_on(place):
        wf.gemm(a.numpy()[::-1, ::-1], b.numpy()[:, ::-1], out=out[::-1, ::-1, ::-1])
    assert_matmul(torch.from_numpy(out), a, b)


@pytest.mark.parametrize("dtype", HALVES)
def test_long_sums_are_kept_in_fp32(device, dtype):
    m, n, k = 64, 4096 if device == "cuda" else 128, 14336
    for low in (-1, 0):
        a, w = (torch.empty(rows, k, device=device).uniform_(low, 1).to(dtype) for rows in (m, n))
        reference = a.double() @ w.double().t()
        for out_dtype in (dtype, torch.float32):
            y = wf.gemm(a, w.t(), out_dtype=out_dtype)
            assert relative_error(y, reference) <= LIMITS[out_dtype]
        if low:
            assert_matmul(y, a, w.t())


def test_a_nan_spoils_only_its_own_row_and_column(place):
    with running_on(place) as device:
        a, b = operand((9, 37), torch.half, device), operand((37, 11), torch.half, device, "t")
        a[2, 0] = a[2, -1] = b[0, 5] = b[-1, 5] = float("nan")
        assert torch.equal(wf.gemm(a, b).isnan(), (a.float() @ b.float()).isnan())


@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize(("n", "k"), [(96, 4096), (1000, 1024), (301, 1001)])
def test_batch_invariant_rows_have_the_same_bits_for_every_m(device, layout, n, k):
    a = torch.randn(3000 if device == "cuda" else 400, k, device=device).bfloat16()
    b = operand((k, n), torch.bfloat16, device, layout[1])
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    whole = wf.gemm(a, b, **options)
    assert_matmul(whole, a, b)
    for first, m in [
        (0, 1),
        (77, 1),
        (3, 2),
        (5, 9),
        (1, 17),
        (60, 33),
        (2, 64),
        (9, 130),
        (0, 300),
    ]:
        assert_same_bits(wf.gemm(a[first : first + m], b, **options), whole[first : first + m])


@pytest.mark.parametrize("shape", [(4, 1024, 7168), (300, 260, 2048)])
def test_the_same_call_gives_the_same_bits(device, shape):
    m, n, k = shape
    a, b = operand((m, k), torch.half, device), operand((k, n), torch.half, device, "t")
    first = wf.gemm(a, b, out_dtype="fp32")
    for _ in range(3):
        assert_same_bits(wf.gemm(a, b, out_dtype="fp32"), first)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(16, 248077, 2560), (4095, 4097, 4099), (4096, 50257, 1600), (2176, 2048, 8192)]
)
def test_shapes_that_fall_off_cliffs_elsewhere(shape):
    check_gemm("cuda", *shape)


def test_numpy_arrays_give_the_bits_that_tensors_do():
    a, b = torch.randn(5, 70).bfloat16(), torch.randn(70, 33).bfloat16()
    y = wf.gemm(*(x.float().numpy().astype(ml_dtypes.bfloat16) for x in (a, b)))
    assert (type(y), y.dtype) == (np.ndarray, ml_dtypes.bfloat16)
    assert np.array_equal(y.astype(np.float32), wf.gemm(a, b).float().numpy())


def test_views_that_c_cannot_address_go_through_a_copy():
    a, b = torch.randn(4, 8).half(), torch.randn(8, 3).half()
    assert_same_bits(wf.gemm(torch._neg_view(a), b), -wf.gemm(a, b))
    out = np.zeros(25, np.uint8)[1:].view(np.float16).reshape(4, 3)
    out[...] = 2
    assert wf.gemm(a.numpy(), b.numpy(), out=out, accumulate=True) is out
    assert_matmul(torch.from_numpy(out.copy()), a, b, 2)
