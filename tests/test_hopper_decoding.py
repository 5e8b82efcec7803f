"""Hopper's small and chained 4-bit kernels, and the bits that they share with the main loop."""

import itertools
from functools import partial

import pytest
import torch
from offers import candidates, settings_of
from packed_weights import FORMATS, random_plain
from products import HALVES, Draws, run_cases

import wavefit as wf
from support import assert_same_bits, c_gemm, decode, random_weight, relative_error
from wavefit._tuning import Trial

CODED = {
    "nf4": {"code": "nf4"},
    "fp4 plain scales": {"code": "fp4", "nested": False, "block_size": 128},
    "nf4 blocks of 32": {"code": "nf4", "block_size": 32},
}
LIMITS = {torch.bfloat16: 3.5e-3, torch.float16: 5e-4}


def plan(shape, **options):
    return wf.plan("gemm4", shape, arch="sm_90", **options)


@pytest.mark.parametrize("code", ["nf4", "int4", "nvfp4"])
@pytest.mark.parametrize("transpose", [True, False])
def test_a_small_layer_is_one_launch_of_it(code, transpose):
    found = plan((440, 2048, 1024), code=code, transpose=transpose)
    assert "hopper_small_decoding" in found.kernel
    assert found.workspace_bytes == 0


def adds_in_order(kernel, settings):
    is_loop = kernel.startswith("gemm_hopper") and "4bit_narrow" not in kernel
    return is_loop and settings.get("splits", 1) == 1 and "panel_n" not in settings


@pytest.mark.parametrize("code", ["nf4", "int4"])
@pytest.mark.parametrize("n", [512, 4096, 28672])
def test_batch_invariance_takes_only_kernels_that_add_alike(code, n):
    for m in (1, 40, 300, 8192):
        found = plan((m, n, 4096), code=code, batch_invariant=True)
        assert adds_in_order(found.kernel, found.parameters)


def weight_and_values(name, shape, dtype):
    if name in CODED:
        q = random_weight(shape, "cuda", dtype, **CODED[name])
        return q, decode(q).double()
    plain = random_plain(shape, "cuda", **FORMATS[name])
    return plain.pack(), plain.values()


def kind(row):
    settings = settings_of(row)
    names = ("tile_k", "cluster_n", "persistent", "tile_n", "row_warps", "slices")
    return row.kernel, *(settings.get(name) for name in names)


def check_bits(row, call, expected):
    assert_same_bits(Trial(row.kernel, row.settings).run(call), expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", [*CODED, *FORMATS])
@pytest.mark.parametrize("transpose", [True, False])
def test_every_kind_of_tile_gives_the_same_bits(name, transpose):
    draws, cases = Draws(name), []
    few = draws.choice([(3, 1536, 6048), (13, 800, 1024), (27, 4096, 2912)])
    shapes = [few, (200, 4576, 1440), (1100, 2528, 96)]
    for dtype, (m, n, k) in itertools.product(HALVES, shapes):
        q, w = weight_and_values(name, (n, k) if transpose else (k, n), dtype)
        a, bias = torch.randn(m, k, device="cuda").to(dtype), torch.randn(n, device="cuda") / 8
        call = partial(wf.gemm_4bit, a, q, bias, transpose=transpose)
        rows = [row for row in candidates(call) if adds_in_order(row.kernel, settings_of(row))]
        expected = call(batch_invariant=True)
        exact = a.double() @ (w.T if transpose else w) + bias
        assert relative_error(expected, exact) < LIMITS[dtype]
        some = {kind(row): row for row in draws.sample(rows, len(rows))}
        for kernel in ("decoding", "wide", *(["chained"] if transpose and m <= 32 else [])):
            assert any(kernel in row.kernel for row in some.values())
        cases += [((row, call, expected), {}) for row in list(some.values())[:60]]
    run_cases(check_bits, cases)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", ["nf4", "int4", "nvfp4"])
def test_it_adds_to_an_output(name):
    q, w = weight_and_values(name, (5000, 320), torch.bfloat16)
    a, held = torch.randn(700, 320, device="cuda").bfloat16(), torch.randn(700, 5000).bfloat16()
    out = held.cuda()
    call = partial(wf.gemm_4bit, a, q, out=out, accumulate=True)
    exact = a.double() @ w.T + held.cuda()
    rows = {kind(row): row for row in candidates(call) if "decoding" in row.kernel}
    assert rows
    for row in rows.values():
        out.copy_(held)
        assert relative_error(Trial(row.kernel, row.settings).run(call), exact) < 3.5e-3


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("exponent", [-22, 0, 19])
def test_fp16_rows_keep_their_bits_whatever_the_weights_range(nested, exponent):
    q = wf.quantize_4bit(torch.randn(1003, 1024, device="cuda") * 2.0**exponent, nested=nested)
    a = (torch.randn(3000, 1024, device="cuda") * 2.0 ** (-exponent / 1.8)).half()
    whole = wf.gemm_4bit(a, q, batch_invariant=True)
    assert relative_error(whole, a.double() @ decode(q).double().T) < LIMITS[torch.float16]
    for m in (1, 9, 32, 100):
        assert_same_bits(wf.gemm_4bit(a[:m], q, batch_invariant=True), whole[:m])


@pytest.mark.gpu
@pytest.mark.parametrize("transpose", [True, False])
def test_transposed_tokens_keep_their_bits_too(transpose):
    q = random_weight((512, 512), "cuda")
    a = torch.randn(512, 64, device="cuda").bfloat16().T
    out = torch.empty(64, 512, device="cuda", dtype=torch.bfloat16)
    c_gemm(a, q, None, out, transpose, batch_invariant=True)
    assert_same_bits(out[:1], wf.gemm_4bit(a[:1], q, transpose=transpose, batch_invariant=True))
