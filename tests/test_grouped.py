"""The grouped and list products, on every place."""

import itertools

import numpy as np
import pytest
import torch
from products import (
    LAYOUTS,
    assert_grouped,
    check_grouped,
    check_list,
    guarded,
    is_simulated,
    laid_out,
    offsets,
    operand,
)

import wavefit as wf
from support import TARGETS, assert_same_bits, random_weight, running_on

GPUS = [pytest.param("cuda", marks=pytest.mark.gpu), *TARGETS]
BF16 = torch.bfloat16


def ragged_operands(device, ragged, groups, length, other=16):
    """a, b and the result's shape, with `length` along the ragged axis."""
    *shapes, shape = {
        "m": ((length, other), (groups, other, other), (length, other)),
        "n": ((groups, other, other), (other, length), (other, length)),
        "k": ((other, length), (length, other), (groups, other, other)),
    }[ragged]
    return *(operand(sizes, BF16, device) for sizes in shapes), shape


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_k_in_every_layout(place, layout):
    sizes, m, n = (
        ([5, 0, 7, 33], 16, 24) if is_simulated(place) else ([5, 7, 0, 300, 8, 24], 136, 264)
    )
    with running_on(place) as device:
        check_grouped(device, "k", sizes, m, n, 0, tail=3, layout=layout, fits=["padded"] * 3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("ragged", ["m", "n", None])
@pytest.mark.parametrize("fit", ["padded", "odd"])
def test_the_other_forms_in_every_layout(device, layout, ragged, fit):
    sizes = [8, 16, 0, 32, 131, 1, 290]
    check_grouped(device, ragged, sizes, 72, 136, 200, tail=21, layout=layout, fits=[fit] * 3)


@pytest.mark.parametrize("ragged", ["m", "n", "k", None])
def test_a_bias_for_each_group_adds_to_an_fp32_result(place, ragged):
    options = {"bias_dtype": BF16, "out_dtype": torch.float32, "accumulate": True}
    with running_on(place) as device:
        check_grouped(device, ragged, [9, 0, 20], 16, 8, 24, tail=3, **options)


@pytest.mark.parametrize("ragged", "mn")
def test_what_lies_past_the_last_offset_is_zero_unless_accumulating(place, ragged):
    with running_on(place) as device:
        a, b, shape = ragged_operands(device, ragged, 2, 48)
        out, offs = laid_out(shape, BF16, device).view, offsets([16, 32], device)
        tail = (out if ragged == "m" else out.t())[32:]
        bias = torch.ones(shape[1], device=device)
        wf.grouped_gemm(a, b, offs, bias, out=out, accumulate=True)
        assert tail.view(torch.int16).eq(-1).all()
        wf.grouped_gemm(a, b, offs, bias, out=out)
        assert tail.view(torch.int16).eq(0).all()
        live = torch.arange(48, device=device) < 32
        assert_grouped(
            out, a, b, [16, 32], live.double()[:, None] if ragged == "m" else live.double()
        )


def test_an_empty_group_has_a_gradient_of_exactly_zero(place):
    sizes, n, k = (
        ([162, 0, 2577, 446, 0, 83], 2048, 768) if place == "cuda" else ([16, 0, 16], 8, 24)
    )
    ends = list(itertools.accumulate(sizes))
    with running_on(place) as device:
        dy, x = operand((n, ends[-1]), BF16, device, "t"), operand((ends[-1], k), BF16, device)
        out = laid_out((len(sizes), n, k), BF16, device).view
        wf.grouped_gemm(dy, x, offsets(ends, device), out=out)
    assert out[1].view(torch.int16).eq(0).all()
    assert_grouped(out, dy, x, ends)


def test_no_groups_and_empty_axes(place):
    with running_on(place) as device:
        a, none = operand((5, 8), BF16, device), torch.zeros(0, dtype=torch.int32, device=device)
        out = laid_out((5, 3), BF16, device).view
        assert wf.grouped_gemm(a, a.new_empty(0, 8, 3), none, out=out).eq(0).all()
        assert wf.grouped_gemm(a, a.t(), none).shape == (0, 5, 5)
        for ragged, sizes in [("m", [0, 0]), ("n", [0]), ("k", [0, 0])]:
            check_grouped(device, ragged, sizes, 4, 4, 4, bias_dtype=BF16)
        check_grouped(device, "m", [2, 3], 0, 4, 0, bias_dtype=BF16)
        check_grouped(device, "m", [2, 3], 0, 4, 0, bias_dtype=BF16, weight={})


@pytest.mark.parametrize("ragged", "mk")
def test_4096_groups(device, ragged):
    sizes = torch.randint(0, 4, (4096,)).tolist()
    check_grouped(device, ragged, sizes, 8, 16, 8, layout="nn" if ragged == "m" else "tn")


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(("n", "k"), [(32, 64), (21, 37)])
def test_4bit_experts_decode_in_the_loop_or_in_panels(place, transpose, n, k):
    options = {"layout": "nt" if transpose else "nn", "weight": {"block_size": 32}}
    with running_on(place) as device:
        check_grouped(device, "m", [3, 0, 17], 0, n, k, tail=2, bias_dtype=BF16, **options)


@pytest.mark.parametrize("four_bit", [False, True])
def test_batch_invariant_rows_do_not_depend_on_the_routing(device, four_bit):
    a, w = operand((700, 1024), BF16, device), operand((4, 1024, 160), BF16, device, "t")
    w = random_weight((4, 160, 1024), device) if four_bit else w
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    whole = wf.grouped_gemm(a, w, offsets([100, 100, 650, 700], device), **options)
    few = wf.grouped_gemm(a[98:103], w, offsets([2, 2, 5, 5], device), **options)
    assert_same_bits(few, whole[98:103])


BAD_OFFSETS = [
    ([20, 10, 30], r"offs\[1\] is 10, but must be from 20"),
    ([-5, 8, 40], r"offs\[0\] is -5, but must be from 0"),
    ([8, 20, 41], r"offs\[2\] is 41.* to 40"),
    ([8, 2**31 - 1, -(2**31)], r"offs\[1\] is 2147483647.* to 40"),
]


def assert_all_nan(a, b, ends, shape, **options):
    out = laid_out(shape, BF16, a.device)
    out.view.zero_()
    guarded(wf.grouped_gemm, a, b, offsets(ends, a.device), out=out.view, **options)
    assert out.view.isnan().all()
    out.assert_guards_intact()


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("ragged", "mnk")
def test_bad_offsets_give_nan_on_a_gpu(gpu, ragged):
    with running_on(gpu) as device:
        a, b, shape = ragged_operands(device, ragged, 3, 40)
        for given, _ in BAD_OFFSETS:
            assert_all_nan(a, b, given, shape)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("weights", ["bf16", "nf4", "nf4-fp32", "fp8"])
@pytest.mark.parametrize(("groups", "rows"), [(3, 12), (3, 600), (150, 300)])
def test_one_bad_offset_gives_nan_with_any_weights(gpu, weights, groups, rows):
    ends = [rows * (group + 1) // groups for group in range(groups)]
    ends[-1] = ends[-2] - 1
    with running_on(gpu) as device:
        a, w = operand((rows, 128), BF16, device), operand((groups, 32, 128), BF16, device)
        options, b = {}, w.mT
        if weights == "fp8":
            (a, scale_a), (w, scale_b) = (wf.quantize_8bit(x, wf.fp8_dtype()) for x in (a, w))
            options, b = {"scale_a": scale_a, "scale_b": scale_b}, wf.preshuffle(w)
        elif weights != "bf16":
            a, b = a.float() if "fp32" in weights else a, wf.quantize_4bit(w)
        if a.dtype is torch.float32:
            assert wf.grouped_gemm(a, b, offsets(ends, device)).isnan().all()
        else:
            assert_all_nan(a, b, ends, (rows, 32), **options)


@pytest.mark.parametrize("ragged", "mnk")
def test_the_cpu_refuses_bad_offsets_and_a_gpu_does_on_request(place, ragged, monkeypatch):
    monkeypatch.setenv("WAVEFIT_CHECK", "0" if place == "cpu" else "1")
    with running_on(place) as device:
        a, b, shape = ragged_operands(device, ragged, 3, 40)
        out = laid_out(shape, BF16, device).view
        for given, cause in BAD_OFFSETS:
            with pytest.raises(ValueError, match=cause):
                wf.grouped_gemm(a, b, offsets(given, device), out=out)
        assert out.isnan().all()
        assert_grouped(wf.grouped_gemm(a, b, offsets([0, 9, 40], device)), a, b, [0, 9, 40])


def test_numpy_arrays_and_strided_offsets():
    a, b, _ = ragged_operands("cpu", "m", 2, 9)
    a, b = a.half(), b.half()
    y = wf.grouped_gemm(a.numpy(), b.numpy(), np.array([4, -1, 9], np.int32)[::2])
    assert_grouped(torch.from_numpy(y), a, b, [4, 9])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_list_with_its_own_sizes_for_each_entry(place, layout):
    shapes = [(16, 24, 40), (0, 8, 8), (9, 8, 0), (40, 8, 16), (1, 1, 1)]
    shapes += [] if is_simulated(place) else [(300, 200, 520), (128, 256, 64), (5, 600, 72)]
    entries = [
        (shape, {"layout": layout, "fits": ["padded"] * 3, "bias_dtype": [None, BF16][i % 2]})
        for i, shape in enumerate(shapes)
    ]
    with running_on(place) as device:
        check_list(device, [*entries, ((7, 5, 3), {"layout": layout})])


def test_a_list_shares_one_launch_and_its_table_may_take_several():
    a = [torch.randn(2 + i % 3, 8).half() for i in range(30)]
    b = [torch.randn(8, 8).half()] * 30
    with wf.simulate("gfx1201") as report:
        results = wf.gemm_list(a, b, out_dtype="fp32")
    assert report.kernels[:-1] == ["gemm_upload"] * 2
    for y, x, w in zip(results, a, b, strict=True):
        assert_grouped(y, x, w, None)


def test_the_longest_list_and_the_shortest(device):
    a, b = operand((4096, 2, 8), BF16, device), operand((4096, 8, 8), BF16, device)
    assert_grouped(torch.stack(wf.gemm_list(a.unbind(), b.unbind())), a, b, None)
    assert wf.gemm_list([], []) == []
