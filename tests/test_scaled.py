"""The scaled product's guarantees, its edge cases, and what it refuses."""

import ml_dtypes
import numpy as np
import pytest
import torch
from products import is_simulated
from scaled import (
    FNUZ,
    OCP,
    check_scaled,
    elements,
    fp8_types,
    scales_for,
)

import wavefit as wf
from support import TARGETS, Guarded, assert_same_bits, relative_error, running_on

E4M3 = torch.float8_e4m3fn


@pytest.fixture
def on(place):
    """The device for operands."""
    with running_on(place) as device:
        yield device


@pytest.fixture
def e4m3(place):
    return fp8_types(place)[0]


def layer(device, dtype, m, n, k, scaling="row"):
    a, w = elements((m, k), dtype, device), elements((n, k), dtype, device)
    return a, wf.preshuffle(w), scales_for(a, scaling, 1)[0], scales_for(w, scaling, 128)[0]


@pytest.mark.parametrize("which", [0, 1], ids=["e4m3", "e5m2"])
def test_every_byte_has_its_value(place, on, which):
    dtype = fp8_types(place)[which]
    w = torch.zeros(256, 16, dtype=torch.uint8, device=on)
    w[:, 0] = torch.arange(256, device=on)
    w, one = w.view(dtype), torch.ones(1, device=on)
    a = torch.ones(1, 16, device=on).to(dtype)
    for y in (wf.scaled_gemm(x, z, one, one, out_dtype=torch.float32) for x, z in [(a, w), (w, a)]):
        torch.testing.assert_close(y.flatten(), w[:, 0].float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_a_long_sum_of_positive_fp8_terms(place, on, e4m3, scaling):
    """batch_invariant keeps K in one piece, which is the hard case."""
    for m, n in [(2, 16)] if is_simulated(place) else [(4, 256), (300, 384)]:
        a, w = ((torch.rand(lines, 18432, device=on) + 0.5).to(e4m3) for lines in (m, n))
        (scale_a, full_a), (scale_b, full_w) = (
            scales_for(a, scaling, 1),
            scales_for(w, scaling, 128),
        )
        options = {"out_dtype": torch.float32, "batch_invariant": True}
        y = wf.scaled_gemm(a, wf.preshuffle(w), scale_a, scale_b, **options)
        assert relative_error(y, full_a @ full_w.t()) <= 1e-3


def test_int8_sums_are_exact(place, on):
    """The halves pass 2^24 and then all but cancel, so no rounding on the way can hide."""
    m, n, k = (2, 16, 4096) if is_simulated(place) else (33, 200, 18432)
    a, w = (torch.randint(100, 128, (lines, k // 2), device=on) for lines in (m, n))
    a, w = torch.cat([a, -a], 1), torch.cat([w, w.flip(1)], 1)
    one = torch.ones(1, device=on)
    for weight in (w.char(), wf.preshuffle(w.char())):
        y = wf.scaled_gemm(a.char(), weight, one, one, out_dtype=torch.float32)
        assert torch.equal(y.double(), a.double() @ w.double().t())


def test_the_greatest_int8_sum(device):
    a, one = torch.full((1, 131072), -128, device=device).char(), torch.ones(1, device=device)
    y = wf.scaled_gemm(a[:, :-1], a[:, :-1], one, one, out_dtype=torch.float32)
    assert y.item() == 131071 * 128 * 128
    with pytest.raises(ValueError, match=r"K is 131072, but .* limit for int8 is 131071"):
        wf.scaled_gemm(a, a, one, one)


def test_a_k_that_is_no_whole_tile(on, e4m3):
    for k in (192, 10944):
        check_scaled(on, 1, 64, k, dtypes=(e4m3, e4m3), scaling="block")


def test_groups_smaller_than_a_tile(on, e4m3):
    check_scaled(
        on, None, 24, 128, dtypes=(e4m3, e4m3), scaling="block", sizes=[8, 16, 0, 5], tail=3
    )


def test_the_same_call_gives_the_same_bits(place, on, e4m3):
    operands = layer(on, e4m3, 4, *((32, 1024) if is_simulated(place) else (7168, 4096)), "block")
    assert_same_bits(wf.scaled_gemm(*operands), wf.scaled_gemm(*operands))


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_batch_invariance(place, on, e4m3, scaling):
    m, n, k = (20, 16, 384) if is_simulated(place) else (300, 260, 2048)
    a, p, scale_a, scale_b = layer(on, e4m3, m, n, k, scaling)
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    whole = wf.scaled_gemm(a, p, scale_a, scale_b, **options)
    for rows in (slice(7, 8), slice(3, 20)):
        assert_same_bits(wf.scaled_gemm(a[rows], p, scale_a[rows], scale_b, **options), whole[rows])


def test_no_depth_gives_the_bias_and_no_rows_give_nothing(place):
    with running_on(place) as device:
        a, p, scale_a, scale_b = layer(device, fp8_types(place)[0], 3, 5, 128)
        assert wf.scaled_gemm(a[:0], p, scale_a[:0], scale_b).shape == (0, 5)
        bias, empty = torch.randn(5, device=device).bfloat16(), wf.unshuffle(p)[:, :0]
        for weight in (empty, wf.preshuffle(empty)):
            y = wf.scaled_gemm(a[:, :0], weight, scale_a, scale_b, bias)
            assert torch.equal(y, bias.expand(3, 5))


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_leading_axes_and_vectors(scaling):
    a, p, scale_a, scale_b = layer("cpu", E4M3, 6, 130, 300, scaling)
    flat = wf.scaled_gemm(a, p, scale_a, scale_b)
    a3, scale3, y3 = (x.unflatten(0, (2, 3)).transpose(0, 1) for x in (a, scale_a, flat))
    assert_same_bits(wf.scaled_gemm(a3, p, scale3, scale_b), y3)
    assert_same_bits(wf.scaled_gemm(a[4], p, scale_a[4], scale_b), flat[4])
    out = torch.zeros(2, 3, 130, dtype=torch.bfloat16).transpose(0, 1)
    assert wf.scaled_gemm(a3, p, scale3, scale_b, out=out, accumulate=True) is out
    assert_same_bits(out, y3)


def test_scales_may_lack_their_axes_of_one():
    a, p, scale_a, scale_b = layer("cpu", E4M3, 6, 20, 300)
    y = wf.scaled_gemm(a, p, scale_a, scale_b)
    assert_same_bits(wf.scaled_gemm(a, p, scale_a[:, 0], scale_b[:, 0]), y)
    experts, offs = elements((2, 20, 300), E4M3, "cpu").mT, torch.tensor([2, 6], dtype=torch.int32)
    each = torch.tensor([0.5, 3.0])
    found = [
        wf.grouped_gemm(a, experts, offs, scale_a=scale_a, scale_b=scales)
        for scales in (each, each[:, None].repeat(1, 20), each[:, None, None].repeat(1, 20, 1))
    ]
    assert found[0].dtype == torch.bfloat16
    assert all(torch.equal(other, found[0]) for other in found)


def test_a_converted_checkpoint_gives_the_same_result():
    a, p, scale_a, scale_b = layer("cpu", E4M3, 3, 16, 32)
    p.data[:2] = torch.tensor([0x80, 0x7E])
    (a_fnuz, doubled_a), (p_fnuz, doubled_b) = wf.to_fnuz(a, scale_a), wf.to_fnuz(p, scale_b)
    expected = wf.scaled_gemm(a, p, scale_a, scale_b)
    assert_same_bits(wf.scaled_gemm(a_fnuz, p_fnuz, doubled_a, doubled_b), expected)
    with wf.simulate("gfx942"):
        torch.testing.assert_close(wf.scaled_gemm(a_fnuz, p_fnuz, doubled_a, doubled_b), expected)


def test_numpy_arrays():
    a, w = (np.arange(lines * 8).reshape(lines, 8).astype(np.int8) for lines in (2, 3))
    half = np.full(1, 0.5, np.float32)
    assert wf.scaled_gemm(a, w, half, half).dtype == ml_dtypes.bfloat16
    y = wf.scaled_gemm(a, wf.preshuffle(w), half, half, out_dtype=np.float32)
    assert np.array_equal(y, a.astype(int) @ w.T / 4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": torch.zeros(4, 256, dtype=E4M3)}, ValueError, r"must end in K = 200"),
        ({"a": torch.zeros(4, 200, dtype=FNUZ[0])}, TypeError, "e4m3fnuz .* e4m3fn, .*to_fnuz"),
        ({"a": torch.zeros(4, 200, dtype=torch.int8)}, TypeError, "a is int8 and the weight is"),
        ({"a": torch.zeros(4, 200)}, TypeError, "a is fp32"),
        ({"weight": torch.zeros(2, 130, 200, dtype=E4M3)}, ValueError, r"is \[N, K\]"),
        ({"weight": np.zeros((130, 200), np.int8)}, TypeError, "weight is a ndarray"),
        ({"scale_a": None}, ValueError, "scale_a is missing"),
        ({"scale_a": torch.ones(4, 1).half()}, TypeError, "scale_a is fp16, but must be fp32"),
        ({"scale_a": torch.ones(2, 4)}, ValueError, r"shape \[4, 1\] or \[4, 2\]"),
        ({"scale_a": torch.ones(4, 2)}, ValueError, "one for each 128x128 block"),
        ({"scale_b": torch.ones(1, 130)}, ValueError, r"shape \[130, 1\] or \[2, 2\]"),
        ({"scale_b": 2.0}, TypeError, "scale_b is a float"),
        ({"bias": torch.ones(4)}, ValueError, r"bias has shape \[4\]"),
        (
            {"a": torch.zeros(4, 200).half(), "weight": torch.zeros(130, 200).half()},
            ValueError,
            "16-bit operands take no scales",
        ),
    ],
)
def test_a_refused_call_writes_nothing(change, error, message):
    names = ("a", "weight", "scale_a", "scale_b")
    arguments = dict(zip(names, layer("cpu", E4M3, 4, 130, 200), strict=True))
    out = Guarded((4, 130), torch.bfloat16, "cpu")
    with pytest.raises(error, match=message):
        wf.scaled_gemm(**arguments | change, out=out.view)
    assert out.memory.isnan().all()


def test_a_result_may_not_overlap_the_scales():
    a, p, _, scale_b = layer("cpu", E4M3, 4, 16, 32)
    out = torch.ones(4, 16)
    with pytest.raises(ValueError, match="out overlaps scale_a"):
        wf.scaled_gemm(a, p, out[:, :1], scale_b, out=out)


@pytest.mark.parametrize("arch", [*TARGETS, "sm_90"])
def test_a_gpu_refuses_the_other_family_of_fp8(arch):
    foreign = OCP if arch == "gfx942" else FNUZ
    assert fp8_types(arch) != foreign
    for dtype in foreign:
        with pytest.raises(TypeError, match=f"a is e.m.*, but the FP8 types of {arch} are"):
            wf.plan("scaled", (16, 64, 128), dtype, arch=arch)


@pytest.mark.parametrize("arch", [*TARGETS, "sm_90"])
def test_a_plan_takes_no_room_for_a_second_weight(arch):
    plan = wf.plan("scaled", (16, 7168, 18432), "fp8", arch=arch, scaling="block")
    assert plan.workspace_bytes < 7168 * 18432 / 4


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    a, p, scale_a, scale_b = layer("cuda", fp8_types("cuda")[0], 4, 16, 32)
    with pytest.raises(ValueError, match="the weight is on cpu, but a is on"):
        wf.scaled_gemm(a, p.to("cpu"), scale_a, scale_b)
    with pytest.raises(ValueError, match="scale_b is on cpu"):
        wf.scaled_gemm(a, p, scale_a, scale_b.cpu())


@pytest.mark.gpu
@pytest.mark.caching
def test_a_graph_follows_its_operands():
    a, p, scale_a, scale_b = layer("cuda", fp8_types("cuda")[0], 16, 512, 4096, "block")
    before, graph = wf.scaled_gemm(a, p, scale_a, scale_b), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = wf.scaled_gemm(a, p, scale_a, scale_b)
    scale_a *= 2
    graph.replay()
    assert_same_bits(y, 2 * before)


@pytest.mark.gpu
@pytest.mark.parametrize("of_a", ["row", "tensor"])
@pytest.mark.parametrize("preshuffled", [False, True])
def test_one_scale_for_each_token_and_blocks_for_the_weight(of_a, preshuffled):
    e4m3 = fp8_types("cuda")[0]
    options = {"dtypes": (e4m3, e4m3), "scaling": (of_a, "block"), "preshuffled": preshuffled}
    for m, n, k in ((5, 300, 7168), (40, 4096, 520), (200, 130, 9000), (1000, 2000, 1024)):
        check_scaled("cuda", m, n, k, **options)
        check_scaled("cuda", m, n, k, **options, bias_dtype=torch.float32, out_dtype=torch.float32)
    for sizes in ([3, 0, 17, 40], [*range(10, 600, 37)]):
        check_scaled(
            "cuda", None, 520, 1100, **options, sizes=sizes, tail=9, bias_dtype=torch.bfloat16
        )
