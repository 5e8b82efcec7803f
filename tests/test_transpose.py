import ctypes
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from offers import candidates

import wavefit as wf
from support import TARGETS, Guarded, assert_same_bits, guarded_copy, running_on
from wavefit._library import check, lib
from wavefit._torch_arrays import TORCH
from wavefit._tuning import Trial

WIDTHS = [torch.uint8, torch.int16, torch.int32, torch.int64]


def random_bits(shape, dtype, device):
    count = math.prod(shape) * dtype.itemsize
    return (
        torch.randint(0, 256, (count + 8,), dtype=torch.uint8, device=device)[:count]
        .view(dtype)
        .view(shape)
    )


@st.composite
def permuted_shapes(draw, most):
    sizes = (
        st.integers(1, 6)
        | st.integers(1, 40)
        | st.integers(60, 330)
        | st.sampled_from([16, 64, 128, 256])
    )
    shape = []
    for _ in range(draw(st.sampled_from([0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8]))):
        shape.append(max(1, min(draw(sizes), most // math.prod(shape))))
    return draw(st.permutations(shape)), draw(st.permutations(range(len(shape))))


def check_transpose(x, perm, offset=0):
    expected = x.permute(perm)
    out = Guarded(expected.shape, x.dtype, x.device, offset=offset)
    assert wf.transpose(x, perm, out=out.view) is out.view
    assert_same_bits(out.view, expected)
    out.assert_guards_intact()


@given(
    problem=permuted_shapes(90_000),
    dtype=st.sampled_from(WIDTHS),
    offsets=st.tuples(*[st.sampled_from([0, 0, 0, 1, 3, 8])] * 2),
    gaps=st.sampled_from([(1, 0), (1, 0), (1, 0), (1, 3), (1, 16), (2, 0)]),
)
def test_any_permutation_is_exact(place, problem, dtype, offsets, gaps):
    shape, perm = problem
    strides = [gaps[0]] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1] + gaps[1]
    with running_on(place) as device:
        check_transpose(
            guarded_copy(random_bits(shape, dtype, device), strides, offsets[0]), perm, offsets[1]
        )


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize(
    "shape", [(256, 384), (272, 400), (509, 415), (512, 415), (509, 384), (3001, 3), (5, 4099)]
)
def test_whole_edge_and_ragged_tiles(place, dtype, shape):
    with running_on(place) as device:
        x = random_bits(shape, dtype, device)
        check_transpose(x, (1, 0))
        if min(shape) >= 256:
            Trial("", "columns_first=0").run(lambda: check_transpose(x, (1, 0)))


@pytest.mark.parametrize("dtype", WIDTHS)
@pytest.mark.parametrize(
    ("shape", "perm", "offset"),
    [
        ((16, 2, 16, 24, 16), (4, 1, 3, 2, 0), 0),
        ((5, 7, 11, 23, 19), (4, 3, 1, 2, 0), 0),
        ((3, 131, 397), (2, 1, 0), 1),
        ((255, 3, 41, 3), (3, 2, 1, 0), 3),
    ],
)
def test_rows_and_columns_may_span_axes(place, dtype, shape, perm, offset):
    with running_on(place) as device:
        x = guarded_copy(random_bits(shape, dtype, device), offset=offset)
        rows = candidates(lambda: check_transpose(x, perm, offset))
        spanning = [row for row in rows if "spanning" in row.kernel]
        assert spanning or place == "cpu"
        for row in spanning[:1] + spanning[-1:] if place in TARGETS else spanning:
            Trial(row.kernel, row.settings).run(lambda: check_transpose(x, perm, offset))


@pytest.mark.parametrize(
    "settings",
    ["in_bytes=64 staged_kb=20 inputs_first=0", "in_bytes=512 staged_kb=40 inputs_first=1"],
)
@pytest.mark.parametrize("dtype", WIDTHS[:2])
def test_the_least_and_the_greatest_gather_tile(place, dtype, settings):
    with running_on(place) as device:
        x = random_bits((37, 6, 45, 11), dtype, device)
        Trial("", settings).run(lambda: check_transpose(x, (3, 1, 2, 0)))


def nibbles(packed, order):
    pair = [packed >> 4, packed & 15]
    return torch.stack(pair if order == "high" else pair[::-1], -1).flatten(-2)


def check_nibbles(device, shape, perm, order, offset):
    x = guarded_copy(random_bits(shape, torch.uint8, device), offset=offset)
    expected = nibbles(x, order).permute(perm)
    out = Guarded(
        (*expected.shape[:-1], expected.shape[-1] // 2), torch.uint8, device, offset=offset
    )
    wf.transpose(x, perm, out=out.view, bits=4, nibble_order=order)
    assert torch.equal(nibbles(out.view, order), expected)
    out.assert_guards_intact()


@given(
    problem=permuted_shapes(30_000),
    order=st.sampled_from(["high", "low"]),
    offset=st.sampled_from([0, 0, 5]),
)
def test_any_permutation_of_nibbles_is_exact(place, problem, order, offset):
    shape, perm = problem if problem[0] else ([3], [0])
    if perm[-1] != len(shape) - 1:
        shape[perm[-1]] += shape[perm[-1]] % 2
    with running_on(place) as device:
        check_nibbles(device, shape, perm, order, offset)


@pytest.mark.parametrize("order", ["high", "low"])
@pytest.mark.parametrize("shape", [(512, 256), (416, 208), (734, 407)])
def test_packed_tiles_of_nibbles(place, order, shape):
    with running_on(place) as device:
        Trial("", "columns_first=0").run(lambda: check_nibbles(device, shape, (1, 0), order, 0))


@pytest.mark.parametrize("shape", [(65536, 2, 2), (2, 65536, 2)])
def test_a_long_axis_may_be_anywhere(device, shape):
    check_transpose(torch.randn(shape, device=device), (1, 0, 2))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.uint8, 4), *[(dtype, None) for dtype in WIDTHS]]
)
def test_full_tiles_have_no_idle_lanes_conflicts_or_checks(target, dtype, bits):
    with wf.simulate(target) as report:
        wf.transpose(random_bits((256, 256), dtype, "cpu"), bits=bits)
    assert report.kernels == [f"transpose_packed_b{bits or 8 * dtype.itemsize}"]
    assert (
        report.idle_workgroups,
        report.idle_lanes,
        report.bank_conflicts,
        report.guarded_accesses,
    ) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("shape", "perm", "offset"),
    [
        ((1001, 1003), (1, 0), 0),
        ((1024, 1024), (1, 0), 1),
        ((40001, 3), (1, 0), 0),
        ((3, 40001), (1, 0), 1),
        ((30, 31, 333), (1, 0, 2), 1),
    ],
)
def test_odd_short_and_unaligned_tensors_keep_wide_accesses(shape, perm, offset):
    x = guarded_copy(random_bits(shape, torch.uint8, "cpu"), offset=offset)
    with wf.simulate("gfx1201") as report:
        check_transpose(x, perm, offset)
    # A wave that moved one byte a lane would need this many instructions each way.
    bytewise = x.numel() / 32
    for kind in ("global_load", "global_store"):
        assert (
            sum(count for name, count in report.instructions.items() if name.startswith(kind))
            < bytewise / 2
        )


def test_any_type_and_view_may_be_moved(device):
    base = torch.randn(6, 10, 14, device=device)
    views = [
        base.to(torch.float8_e4m3fn),
        base > 0,
        base.double()[::2, 3:],
        base[0].expand(4, -1, -1),
        base[:, :0],
    ]
    for x in [*views, torch.complex(base, base).conj()]:
        assert_same_bits(wf.transpose(x), x.mT.resolve_conj())
    assert torch.equal(wf.transpose(base, (-1, 0, 1)), base.permute(2, 0, 1))


@pytest.mark.parametrize("target", ["cpu", "gfx942"])
def test_numpy_arrays_may_run_backwards(target):
    x = np.arange(300 * 200, dtype=np.int16).reshape(300, 200)
    with running_on(target):
        for view in (x[::-1], x[:, ::-1], x.astype(">f8")):
            assert np.array_equal(wf.transpose(view), view.T)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"perm": (0, 0)}, ValueError, r"perm is \[0, 0\]"),
        ({"perm": (0, 1, 2)}, ValueError, r"perm is \[0, 1, 2\]"),
        ({"perm": (0, 2**40)}, ValueError, "perm is"),
        ({"perm": "10"}, TypeError, "perm is '10'"),
        ({"x": torch.ones(4)}, ValueError, "needs two axes"),
        ({"x": torch.ones([1] * 9)}, ValueError, "x has rank 9"),
        ({"x": torch.ones(2, 2, dtype=torch.complex128)}, TypeError, "x is complex128"),
        ({"x": np.ones((2, 2), object)}, TypeError, "x is object"),
        ({"out": torch.ones(3, 4)}, ValueError, r"out has shape \[3, 4\].*\[4, 3\]"),
        ({"out": torch.ones(4, 3).int()}, TypeError, "out is int32"),
        ({"bits": 4}, ValueError, "bits is 4"),
        ({"bits": 3}, ValueError, "bits is 3"),
        ({"x": torch.ones(3, 4).byte(), "bits": 4}, ValueError, "goes last must be even"),
        ({"nibble_order": "big"}, ValueError, "nibble_order is 'big'"),
    ],
)
def test_a_bad_request_is_refused(arguments, error, cause):
    with pytest.raises(error, match=cause):
        wf.transpose(**{"x": torch.ones(3, 4)} | arguments)


def test_an_output_that_overlaps_the_input_is_refused(device):
    memory = torch.arange(31.0, device=device)
    with pytest.raises(ValueError, match="out overlaps x"):
        wf.transpose(memory[:16].view(4, 4), out=memory[15:].view(4, 4))
    with pytest.raises(ValueError, match="out overlaps x"):
        wf.transpose(memory[:16].view(4, 4), out=memory[15:].view(4, 4).t())
    assert memory.tolist() == list(range(31))
    wf.transpose(memory[:15].view(3, 5), out=memory[15:30].view(3, 5).t())
    assert torch.equal(memory[15:30], memory[:15])


def test_c_refuses_a_bad_permutation():
    x, out = torch.ones(2, 2), torch.ones(2, 2)
    with pytest.raises(ValueError, match=r"perm is \[1, -1\]"):
        check(
            lib.wavefit_transpose(
                TORCH.describe(x, "x"),
                (ctypes.c_int32 * 2)(1, -1),
                TORCH.describe(out, "out"),
                None,
            )
        )


@pytest.mark.parametrize("arch", ["sm_90", "gfx950"])
def test_plans_merge_axes_and_keep_within_the_grid(arch):
    merged = wf.plan("transpose", (4, 8192, 32, 128), "fp8", perm=(0, 2, 3, 1), arch=arch)
    assert (merged.parameters["axes"], merged.parameters["groups"], merged.workspace_bytes) == (
        3,
        merged.threads // 32,
        0,
    )
    huge = wf.plan("transpose", (2**19, 2**19), "int8", arch=arch)
    assert (
        huge.parameters["tiles"] * huge.parameters["tile_rows"] * huge.parameters["tile_columns"]
        == 2**38
    )
    assert arch == "sm_90" or huge.workgroups * huge.threads < 2**32
