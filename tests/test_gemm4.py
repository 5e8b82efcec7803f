import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wavefit as wf
from support import (
    BLOCK_SIZES,
    DTYPES,
    ERROR_LIMITS,
    Guarded,
    assert_product,
    assert_same_bits,
    c_gemm,
    decode,
    guarded_copy,
    random_weight,
    relative_error,
    running_on,
    with_packed_offset,
)

LAYOUTS = st.tuples(
    st.sampled_from(["rows", "rows", "rows", "padded", "odd", "columns", "spaced"]),
    st.sampled_from([0, 0, 0, 1, 8]),
)


def strides_for(layout, rows, columns):
    return {
        "rows": (max(columns, 1), 1),
        "padded": (columns + 16, 1),
        "odd": (columns + 3, 1),
        "columns": (1, rows + 1),
        "spaced": (2 * columns + 1, 2),
    }[layout]


def check_random_product(
    device, m, n, k, dtype, options, bias_dtype, layouts, packed_offset, transpose
):
    q = random_weight((n, k) if transpose else (k, n), device, dtype, **options)
    q = with_packed_offset(q, packed_offset)
    (a_layout, a_offset), (out_layout, out_offset) = layouts
    a = guarded_copy(
        torch.randn(m, k, device=device).to(dtype), strides_for(a_layout, m, k), a_offset
    )
    bias = bias_dtype and guarded_copy(torch.randn(n, device=device).to(bias_dtype), (2,), 1)
    out = Guarded((m, n), dtype, device, strides_for(out_layout, m, n), out_offset)
    c_gemm(a, q, bias, out.view, transpose)
    assert_product(out.view, a, q, bias, transpose)
    out.assert_guards_intact()


@given(
    m=st.integers(0, 9) | st.integers(1, 140),
    n=st.integers(0, 40) | st.integers(1, 700),
    k=st.integers(0, 70) | st.integers(1, 2200) | st.integers(1, 70).map(lambda k: 32 * k),
    dtype=st.sampled_from(DTYPES),
    options=st.fixed_dictionaries(
        {
            "code": st.sampled_from(["nf4", "fp4"]),
            "block_size": st.sampled_from(BLOCK_SIZES),
            "nested": st.booleans(),
        }
    ),
    bias_dtype=st.sampled_from([None, *DTYPES]),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    packed_offset=st.sampled_from([0, 0, 0, 0, 1, 8]),
    transpose=st.sampled_from([True, True, True, False]),
)
def test_any_shape_stride_and_type(
    device, m, n, k, dtype, options, bias_dtype, layouts, packed_offset, transpose
):
    check_random_product(
        device, m, n, k, dtype, options, bias_dtype, layouts, packed_offset, transpose
    )


@pytest.mark.gpu
@given(
    m=st.integers(1, 20) | st.integers(1, 200),
    n=st.integers(1, 600) | st.integers(1, 9000) | st.integers(9000, 40000),
    k=st.integers(1, 80).map(lambda k: 64 * k),
    dtype=st.sampled_from(DTYPES[:2]),
    block_size=st.sampled_from([64, 64, 128, 4096]),
    nested=st.booleans(),
    bias_dtype=st.sampled_from([None, torch.float32]),
    layouts=st.tuples(st.tuples(st.sampled_from(["rows", "padded"]), st.just(0)), LAYOUTS),
)
def test_aligned_layers_of_any_size(m, n, k, dtype, block_size, nested, bias_dtype, layouts):
    options = {"block_size": block_size, "nested": nested}
    check_random_product("cuda", m, n, k, dtype, options, bias_dtype, layouts, 0, True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transpose", [True, False])
def test_positive_data_stays_within_the_limit_over_a_long_k(device, dtype, transpose):
    w = torch.rand((64, 28672) if transpose else (28672, 64), device=device) / 8
    q = wf.quantize_4bit(w)
    a = torch.rand(5, 28672, device=device).to(dtype)
    reference = a.double() @ (decode(q).t() if transpose else decode(q)).double()
    assert relative_error(wf.gemm_4bit(a, q, transpose=transpose), reference) <= ERROR_LIMITS[dtype]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("m", [1, 8, 300])
def test_inputs_of_one_sign_do_not_add_up_the_rounding_of_the_code(place, dtype, m):
    with running_on(place) as device:
        q = wf.quantize_4bit(torch.randn(256, 1024, device=device))
        a = torch.randn(m if device == "cuda" else min(m, 20), 1024, device=device).relu().to(dtype)
        y = wf.gemm_4bit(a, q)
    assert relative_error(y, a.double() @ decode(q).t().double()) <= ERROR_LIMITS[dtype]


@pytest.mark.parametrize(("weight_scale", "input_scale"), [(1e-7, 1e3), (1e5, 1e-3)])
def test_scales_outside_the_range_of_fp16_keep_their_precision(device, weight_scale, input_scale):
    q = wf.quantize_4bit(torch.randn(64, 256, device=device) * weight_scale)
    a = (torch.randn(8, 256, device=device) * input_scale).half()
    assert_product(wf.gemm_4bit(a, q), a, q)


@pytest.mark.parametrize("k", [256, 250])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_spoils_only_its_own_row(device, k, dtype):
    q = random_weight((100, k), device)
    a = torch.randn(5, k, device=device).to(dtype)
    a[2, 0] = a[2, -1] = float("nan")
    spoilt = wf.gemm_4bit(a, q).isnan()
    assert spoilt.any(1).tolist() == spoilt.all(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "k"), [(96, 4096), (4000, 1024), (300, 1001)])
@pytest.mark.parametrize("transpose", [True, False])
def test_batch_invariant_rows_have_the_same_bits_for_every_m(device, dtype, n, k, transpose):
    q = random_weight((n, k) if transpose else (k, n), device)
    options = {"batch_invariant": True, "transpose": transpose}
    a = torch.randn(130, k, device=device).to(dtype)
    whole = wf.gemm_4bit(a, q, **options)
    assert_product(whole, a, q, transpose=transpose)
    for first, m in [(0, 1), (77, 1), (3, 2), (5, 9), (1, 17), (60, 33), (2, 64)]:
        rows = slice(first, first + m)
        assert_same_bits(wf.gemm_4bit(a[rows], q, **options), whole[rows])


@pytest.mark.parametrize(
    "shape", [(96,), (1, 96), (2, 3, 96), (2, 0, 96), (1, 2, 1, 3, 1, 2, 1, 96)]
)
def test_leading_axes_are_kept(device, shape):
    q = random_weight((40, 96), device)
    a, bias = torch.randn(shape, device=device).half(), torch.randn(40, device=device).half()
    assert_product(wf.gemm_4bit(a, q, bias), a, q, bias)


def test_views_give_the_bits_of_their_contiguous_copies(device):
    q = random_weight((200, 128), device)
    base = torch.randn(6, 8, 257, device=device).bfloat16()
    for a in (
        base[..., 1:129],
        base[:, ::2, :256:2],
        base[..., :128].transpose(0, 1),
        base[:1, :1, :128].expand(3, 2, -1),
    ):
        expected = wf.gemm_4bit(a.contiguous(), q)
        out = torch.zeros(200, *a.shape[1::-1], device=device).bfloat16().permute(2, 1, 0)
        assert wf.gemm_4bit(a, q, out=out) is out
        assert_same_bits(out, expected)


@pytest.mark.parametrize("m", [1, 2])
def test_one_layout_rule_holds_for_every_m(device, m):
    q = random_weight((128, 64), device)
    a = torch.randn(m, 128, device=device).bfloat16()
    with pytest.raises(ValueError, match=r"last size must be K = 64.*\[128, 64\]"):
        wf.gemm_4bit(a, q)
    assert_product(wf.gemm_4bit(a, q, transpose=False), a, q, transpose=False)


@pytest.mark.parametrize("storage", DTYPES)
def test_bytes_stored_under_another_dtype_give_the_same_result(device, storage):
    q = random_weight((24, 100), device)
    a = torch.randn(3, 100, device=device).half()
    assert q.stored_as(storage).packed.dtype == storage
    assert_same_bits(wf.gemm_4bit(a, q.stored_as(storage)), wf.gemm_4bit(a, q))


def test_a_weight_follows_its_memory_when_that_moves():
    q, a = random_weight((64, 64), "cpu"), torch.randn(2, 64)
    before = wf.gemm_4bit(a, q)
    q.packed.share_memory_().zero_()
    assert not torch.equal(wf.gemm_4bit(a, q), before)
    assert_product(wf.gemm_4bit(a, q), a, q)


def test_autograd_sees_that_out_was_written():
    out = torch.ones(2, 8)
    loss = (torch.ones(2, 8, requires_grad=True) * out).sum()
    wf.gemm_4bit(torch.randn(2, 64), random_weight((8, 64), "cpu"), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("ours", "theirs"), list(zip([ml_dtypes.bfloat16, np.float16, np.float32], DTYPES, strict=True))
)
def test_numpy_arrays_give_the_bits_that_tensors_do(ours, theirs):
    w, a, bias = (torch.randn(shape).to(theirs) for shape in [(33, 70), (5, 70), (33,)])
    as_array = [tensor.float().numpy().astype(ours) for tensor in (w, a, bias)]
    q = wf.quantize_4bit(as_array[0])
    y = wf.gemm_4bit(as_array[1][::-1], q, as_array[2])
    assert (type(y), y.dtype, q.dtype) == (np.ndarray, ours, ours)
    expected = wf.gemm_4bit(a.flip(0), wf.quantize_4bit(w), bias)
    assert np.array_equal(y.astype(np.float32), expected.float().numpy())
    dense = wf.dequantize_4bit(
        wf.Weight4bit.from_state_dict(q.state_dict("w"), "w"), dtype=np.float32
    )
    assert np.array_equal(dense, decode(wf.quantize_4bit(w)).numpy())
