"""The CPU's loops over quantised weights: every decoder, at the edges of tiles and tasks."""

import sys

import pytest
import torch
from packed_weights import FORMATS, LIMITS, random_plain

import wavefit as wf
from support import assert_same_bits, decode, run

BITSANDBYTES = {
    "nf4": {},
    "nf4 32": {"block_size": 32, "nested": False},
    "fp4 32 nested": {"code": "fp4", "block_size": 32},
    "fp4 64": {"code": "fp4", "nested": False},
    "nf4 128": {"block_size": 128},
    "nf4 512": {"block_size": 512},
}
PACKED = FORMATS | {"int8 g64": {"code": "int8", "group": 64}}
each_format = pytest.mark.parametrize("name", [*BITSANDBYTES, *PACKED])
each_direction = pytest.mark.parametrize("transpose", [True, False])


def weight_and_values(name, shape):
    if name in PACKED:
        plain = random_plain(shape, **PACKED[name])
        return plain.pack(), plain.values()
    q = wf.quantize_4bit(torch.randn(shape) * torch.rand(*shape[:-1], 1), **BITSANDBYTES[name])
    return q, decode(q).double()


def assert_near(found, expected):
    errors = (found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() <= LIMITS[found.dtype]


@each_format
@each_direction
@pytest.mark.parametrize(
    "shape", [(70, 2176), (530, 1120), (37, 1057), (21, 190), (19, 1), (1, 67)], ids=str
)
def test_a_row_is_right_and_the_same_in_any_batch(name, shape, transpose):
    q, w = weight_and_values(name, shape)
    a = torch.randn(101, shape[transpose])
    whole = wf.gemm_4bit(a, q, transpose=transpose, batch_invariant=True)
    expected = a.double() @ (w.T if transpose else w)
    assert (whole - expected).abs().max() <= 1e-5 * expected.abs().max()
    for m in (1, 2, 3, 4, 5, 7, 16):
        assert_same_bits(
            wf.gemm_4bit(a[-m:], q, transpose=transpose, batch_invariant=True), whole[-m:]
        )


@each_format
@each_direction
def test_threads_do_not_change_the_bits(name, transpose):
    q, _ = weight_and_values(name, (700, 1100))
    a, threads, results = torch.randn(9, q.shape[transpose]), torch.get_num_threads(), []
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            results.append(wf.gemm_4bit(a, q, transpose=transpose))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)


@each_format
@pytest.mark.parametrize("dtype", LIMITS)
def test_dequantising_rounds_each_value_once(name, dtype):
    q, w = weight_and_values(name, (2, 35, 1101))
    assert torch.equal(wf.dequantize_4bit(q, dtype=dtype), w.float().to(dtype))


@pytest.mark.parametrize("code", ["mxfp4", "nvfp4"])
@pytest.mark.usefixtures("unchecked_values")
def test_every_byte_of_scale(code):
    plain = random_plain((256, 16), code=code)
    plain.scales.view(torch.uint8)[:, 0] = torch.arange(256)
    expected = plain.values().float()
    expected[255 if code == "mxfp4" else 127 :] = torch.nan
    found = wf.dequantize_4bit(plain.pack(), dtype=torch.float32)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [64, 96, 77, 1100])
@pytest.mark.parametrize("m", [1, 9])
def test_a_nan_block_spoils_only_its_own_rows(k, m):
    w = torch.randn(40, k)
    w[20, 0] = torch.nan
    q = wf.quantize_4bit(w, block_size=32, nested=False)
    spoiled = decode(q).isnan().any(1)
    assert 1 <= spoiled.sum() <= 2
    assert torch.equal(wf.gemm_4bit(torch.randn(m, k), q).isnan(), spoiled.expand(m, -1))


@each_direction
@pytest.mark.parametrize("name", ["nf4", "int4 act-order", "nvfp4"])
def test_tiny_activations_beside_huge_ones(name, transpose):
    q, w = weight_and_values(name, (150, 200))
    a = torch.randn(7, w.shape[transpose])
    a[1] *= 2.0**-100
    a[3] *= 2.0**100  # scaling this row up, for its one tiny value, overflows
    a[3:5, 5] = 2.0**-140
    assert_near(wf.gemm_4bit(a, q, transpose=transpose), a.double() @ (w.T if transpose else w))


@pytest.mark.parametrize("name", ["nf4", "int4 act-order"])
def test_more_activations_than_are_converted_at_once(name):
    q, w = weight_and_values(name, (40, 20000))
    a = torch.randn(20000, 250).half().T
    assert_near(wf.gemm_4bit(a, q), a.double() @ w.T)


@each_format
@each_direction
def test_experts_with_fp32_inputs(name, transpose):
    q, w = weight_and_values(name, (3, 45, 171))
    b, sizes = w.mT if transpose else w, [1, 11, 3]
    a, ends = torch.randn(15, b.shape[1]), torch.tensor(sizes).cumsum(0).int()
    expected = torch.cat([x @ own for x, own in zip(a.double().split(sizes), b, strict=True)])
    assert_near(wf.grouped_gemm(a, q, ends, transpose=transpose), expected)


@pytest.mark.subprocess
@pytest.mark.parametrize("level", ["avx2", "none"])
def test_lower_simd_levels(level):
    run(sys.executable, "-m", "pytest", __file__, "-k", "not simd_levels", WAVEFIT_SIMD=level)
