"""Tensors at and past 2^31 elements, and grids past a launch's limits."""

import pytest
import torch
from products import assert_grouped, assert_matmul, laid_out, offsets

import wavefit as wf
from support import DTYPES, assert_product, assert_same_bits, decode, random_weight

pytestmark = [pytest.mark.gpu, pytest.mark.large]


@pytest.fixture(autouse=True)
def free_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("rows", [65536, 65537])
def test_quantising_at_and_past_2_to_the_31(rows):
    w = torch.randn(rows, 32768, device="cuda")
    q = wf.quantize_4bit(w)
    last = wf.quantize_4bit(w[-2:], nested=False)
    assert_same_bits(q.packed[-32768:], last.packed)
    dense = wf.dequantize_4bit(q)
    assert torch.allclose(dense[-2:], decode(last), rtol=0.02)
    assert (dense.sub_(w).norm(dim=1) / w.norm(dim=1)).max() < 0.1


@pytest.mark.parametrize("k", [32768, 32769])
def test_a_weight_past_2_to_the_32_elements(k):
    n = 131072 + 64
    w = torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
    q, last = wf.quantize_4bit(w, nested=False), wf.quantize_4bit(w[-128:], nested=False)
    for dtype, m in [(DTYPES[0], 1), (DTYPES[0], 40), (DTYPES[0], 70), (DTYPES[2], 1)]:
        a = torch.randn(m, k, device="cuda").to(dtype)
        assert_product(wf.gemm_4bit(a, q)[:, -128:], a, last)


@pytest.mark.parametrize(("dtype", "k"), [(DTYPES[0], 64), (DTYPES[0], 8), (DTYPES[2], 8)])
def test_an_output_past_2_to_the_31(dtype, k):
    q, a = random_weight((32768, k), "cuda"), torch.randn(65537, k, device="cuda").to(dtype)
    out = torch.full((65537, 32768), float("nan"), dtype=dtype, device="cuda")
    wf.gemm_4bit(a, q, out=out)
    assert not out.isnan().any()
    assert_product(out[-3:], a[-3:], q)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("transpose", [True, False])
def test_more_tokens_than_a_grid_has_rows(dtype, transpose):
    q, a = random_weight((64, 64), "cuda"), torch.randn(600_001, 64, device="cuda").to(dtype)
    assert_product(wf.gemm_4bit(a, q, transpose=transpose), a, q, transpose=transpose)


@pytest.mark.parametrize("shape", [(65537, 32768), (65552, 32768), (2**28 + 1, 8)])
def test_transposes_past_2_to_the_31(shape):
    x = torch.randint(0, 256, shape, dtype=torch.uint8, device="cuda")
    assert torch.equal(wf.transpose(x), x.t())


def test_a_cast_past_2_to_the_31():
    x = torch.randn(65537, 32768, dtype=torch.float16, device="cuda")
    x[-1, -1] = 100
    y, y_t, amax = wf.cast_transpose(x, 1.0, torch.float8_e4m3fn)
    assert_same_bits(y[-2:], x[-2:].to(torch.float8_e4m3fn))
    assert torch.equal(y_t.view(torch.uint8), y.view(torch.uint8).t())
    assert amax == 100
    assert_same_bits(wf.quantize_8bit(x, "fp8")[0][-2:], wf.quantize_8bit(x[-2:], "fp8")[0])


def bf16(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@pytest.mark.parametrize(("batches", "m", "n", "k"), [(8209, 512, 512, 1), (1, 65537, 32768, 8)])
def test_a_dense_output_past_2_to_the_31(batches, m, n, k):
    a, b = bf16(batches, m, k), bf16(batches, k, n)
    out = laid_out((batches, m, n), torch.bfloat16, "cuda")
    y = wf.gemm(a, b, out=out.view)
    assert not y.isnan().any()
    assert_matmul(y[-2:, -3:], a[-2:, -3:], b[-2:])
    assert_matmul(y[:2, :3], a[:2, :3], b[:2])
    assert out.memory[:256].isnan().all()
    assert out.memory[-256:].isnan().all()


@pytest.mark.parametrize("k", [32768, 32769])
@pytest.mark.parametrize("m", [8, 300])
def test_a_dense_operand_past_2_to_the_32_elements(m, k):
    a, w = bf16(m, k), bf16(131072 + 64, k)
    assert_matmul(wf.gemm(a, w.t())[:, -128:], a, w[-128:].t())
    dy = bf16(m, len(w))
    assert_matmul(wf.gemm(dy, w)[:, -128:], dy, w[:, -128:])


def test_the_last_of_many_large_experts():
    a, w = bf16(5, 4096), bf16(80, 14336, 4096)
    offs = offsets([0] * 79 + [5], "cuda")
    assert_matmul(wf.grouped_gemm(a, w.mT, offs), a, w[-1].t())
    q, last = wf.quantize_4bit(w, nested=False), wf.quantize_4bit(w[-1], nested=False)
    assert_product(wf.grouped_gemm(a, q, offs), a, last)
    dy = bf16(5, 14336)
    assert_product(wf.grouped_gemm(dy, q, offs, transpose=False), dy, last, transpose=False)
    wf.grouped_gemm(dy.t(), a, offs, out=w)
    assert_grouped(w[-2:], dy.t(), a, [0, 5])
