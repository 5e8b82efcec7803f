"""The small-M 4-bit kernel of AMD's matrix units, in the simulator."""

from functools import partial

import pytest
import torch
from packed_weights import FORMATS, LIMITS, random_plain

import wavefit as wf
from support import AMD_TARGETS, decode, random_weight
from wavefit._tuning import Trial

pytestmark = pytest.mark.parametrize("target", AMD_TARGETS)
CODED = {
    "nf4": {},
    "nf4 plain": {"nested": False},
    "fp4 g256": {"code": "fp4", "block_size": 256},
}


def weight(name, shape):
    if name in CODED:
        q = random_weight(shape, "cpu", torch.float32, **CODED[name])
        return q, decode(q).double()
    plain = random_plain(shape, "cpu", **FORMATS[name])
    return plain.pack(), plain.values()


def simulated(target, call, nested=True):
    """Only the lookups of nested scales may conflict, since their addresses are data."""
    with wf.simulate(target, compute_units=2) as report:
        result = call()
    assert "_wave_" in report.kernels[-1]
    assert nested or report.bank_conflicts == 0
    return result


def assert_near(found, expected, factor=1):
    limit = factor * LIMITS[found.dtype]
    assert ((found.double() - expected).norm(dim=-1) <= 2 * limit * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("name", [*CODED, *(n for n in FORMATS if "order" not in n)])
def test_odd_shapes_of_every_format(target, name):
    if target == "gfx1100" and "int8" in name:
        assert "simt" in wf.plan("gemm4", (2, 64, 128), code="int8", arch=target).kernel
        return
    k = 704 if name in CODED else 712
    q, w = weight(name, (37, k))
    for m, dtype, slices in ((3, torch.float16, 1), (29, torch.bfloat16, 2)):
        a = torch.randn(m, k).to(dtype)
        call = partial(Trial("", f"slices={slices}").run, partial(wf.gemm_4bit, a, q))
        assert_near(simulated(target, call, name in CODED and q.nested), a.double() @ w.T)


@pytest.mark.parametrize("settings", ["slices=8 row_warps=1", "slices=1 row_warps=4"])
def test_waves_with_no_k_blocks_or_no_rows(target, settings):
    q, w = weight("nf4", (33, 192))
    a = torch.randn(17, 192).bfloat16()
    call = partial(Trial("", settings).run, partial(wf.gemm_4bit, a, q))
    assert_near(simulated(target, call), a.double() @ w.T)


def test_an_integer_weight_comes_out_exactly(target):
    q, w = weight("int4 g32 zeros fp16", (16, 128))
    a = torch.eye(128)[::4].bfloat16()
    assert torch.equal(simulated(target, partial(wf.gemm_4bit, a, q)), w.T[::4].bfloat16())


def test_gate_and_up_keep_their_own_nested_scales(target):
    (gate, w_gate), (up, w_up) = (
        (q, decode(q).double())
        for q in (wf.quantize_4bit(torch.randn(40, 320) * size) for size in (0.05, 3))
    )
    a = torch.randn(5, 320).half()
    y = simulated(target, partial(wf.merged_gemm_4bit, a, [gate, up], activation="swiglu"))
    assert_near(y, torch.nn.functional.silu(a.double() @ w_gate.T) * (a.double() @ w_up.T), 3)


def test_experts_with_a_codebook(target):
    q, w = weight("nf4", (4, 24, 192))
    sizes = [2, 0, 19, 1]
    a, ends = torch.randn(sum(sizes) + 2, 192).bfloat16(), torch.tensor(sizes).cumsum(0).int()
    y = simulated(target, partial(wf.grouped_gemm, a, q, ends))
    rows = a.double()[:-2].split(sizes)
    assert_near(y[:-2], torch.cat([x @ w[e].T for e, x in enumerate(rows)]))
    assert not y[-2:].any()


@pytest.mark.parametrize("name", ["nf4", "nf4 plain", "int4 g32 zeros fp16", "mxfp4", "nvfp4"])
def test_two_pairs_of_strips_to_a_wave(target, name):
    """The last wave has a short second pair, or none."""
    kernel = f"gemm_{'codebook' if name in CODED else name.split()[0]}_wave_m32_tall_bf16"
    for n in (101, 72):
        q, w = weight(name, (n, 704))
        a = torch.randn(27, 704).bfloat16()
        call = partial(Trial(kernel, "slices=2").run, partial(wf.gemm_4bit, a, q))
        if target.startswith("gfx1"):
            with pytest.raises(ValueError, match="no candidate"):
                simulated(target, call)
            return
        assert_near(simulated(target, call, name == "nf4"), a.double() @ w.T)
    gated = partial(wf.merged_gemm_4bit, a, [q, q], activation="swiglu")
    y = simulated(target, partial(Trial(kernel).run, gated))
    assert_near(y, torch.nn.functional.silu(a.double() @ w.T) * (a.double() @ w.T), 3)


def test_every_code_and_scale_of_nvfp4_comes_out_exactly(target):
    codes = torch.arange(16, dtype=torch.uint8).repeat(32, 4)
    scales = torch.arange(128, dtype=torch.uint8).clamp(max=126).view(32, 4)
    q = wf.pack_4bit(
        codes, scales.view(torch.float8_e4m3fn), code="nvfp4", global_scale=torch.ones(1)
    )
    for dtype in (torch.bfloat16, torch.float16):
        y = simulated(target, partial(wf.gemm_4bit, torch.eye(64, dtype=dtype), q))
        assert torch.equal(y, wf.dequantize_4bit(q, dtype=dtype).T)
