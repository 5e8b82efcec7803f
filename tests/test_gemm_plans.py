"""What the planners promise of the dense, grouped and many-token 4-bit products."""

import random
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from products import LAYOUTS

import wavefit as wf
from support import AMD_TARGETS, run_python
from wavefit._tuning import Trial

ARCHES = ["sm_80", "sm_86", "sm_90", "sm_120", *AMD_TARGETS]
SIZES = (
    st.integers(1, 300) | st.integers(1, 2**15) | st.integers(1, 256).map(lambda size: 128 * size)
)
SHAPES = st.tuples(SIZES, SIZES, SIZES)


@settings(max_examples=400)
@given(arch=st.sampled_from(ARCHES), shape=SHAPES, layout=st.sampled_from(LAYOUTS))
def test_a_workspace_holds_only_partial_sums_and_one_copy_of_what_is_unaligned(arch, shape, layout):
    m, n, k = shape
    plan = wf.plan("gemm", shape, arch=arch, layout=layout)
    p = plan.parameters
    partial_sums = 4 * p["tile_m"] * p["tile_n"] * p["split_tiles"] * p["splits"]
    stored = [(m, k) if layout[0] == "n" else (k, m), (k, n) if layout[1] == "n" else (n, k)]
    copies = sum(2 * (rows + 64) * (length + 64) for rows, length in stored if length % 8)
    assert plan.workspace_bytes <= partial_sums + copies + 32  # a counter, and alignment
    invariant = wf.plan("gemm", shape, arch=arch, layout=layout, batch_invariant=True)
    assert invariant.parameters["splits"] == 1


@settings(max_examples=400)
@given(
    arch=st.sampled_from(ARCHES),
    shape=st.tuples(*[st.integers(1, 300).map(lambda size: 8 * size)] * 3),
    groups=st.integers(1, 4096),
    form=st.sampled_from([("m", "nt"), ("m", "nn"), ("n", "nt"), ("k", "tn")]),
)
def test_aligned_groups_need_under_a_megabyte(arch, shape, groups, form):
    plan = wf.plan("grouped", shape, arch=arch, groups=groups, ragged=form[0], layout=form[1])
    assert plan.workgroups > 0
    assert plan.workspace_bytes < 1e6


@settings(max_examples=400)
@given(
    arch=st.sampled_from(ARCHES),
    shape=st.tuples(SIZES, SIZES, SIZES | st.integers(1, 2**20)),
    transpose=st.booleans(),
)
def test_a_4bit_product_stays_within_32_megabytes(arch, shape, transpose):
    assert wf.plan("gemm4", shape, arch=arch, transpose=transpose).workspace_bytes <= 32e6


@pytest.mark.parametrize(
    ("arch", "shape", "options", "route"),
    [
        ("sm_90", (64, 4096, 4096), {}, "streamed"),
        ("sm_90", (65, 4096, 4096), {}, "in the loop"),
        ("sm_80", (65, 4096, 4097), {}, "in panels"),
        ("sm_90", (4096, 4096, 4096), {"dtype": "fp32"}, "streamed"),
        ("sm_90", (4096, 4096, 4096), {"batch_invariant": True}, "in the loop"),
        ("sm_90", (1, 4096, 4097), {"transpose": False}, "in the loop"),
        ("sm_90", (1, 4097, 4096), {"transpose": False}, "in the loop"),
        ("sm_90", (128, 4096, 4097), {}, "streamed"),
        ("sm_90", (129, 4096, 4097), {}, "in the loop"),
        ("sm_90", (32, 512, 4097), {}, "streamed"),
        ("sm_90", (33, 512, 4097), {}, "in the loop"),
        ("sm_90", (8, 4096, 4097), {"block_size": 32}, "streamed"),
        ("sm_90", (9, 4096, 4097), {"block_size": 32}, "in the loop"),
        ("sm_80", (1, 4097, 4096), {"transpose": False}, "streamed"),
        ("sm_80", (99, 4097, 4096), {"transpose": False}, "in panels"),
        ("gfx950", (32, 4096, 4096), {}, "streamed"),
        ("gfx950", (33, 4096, 4096), {}, "in the loop"),
        ("gfx950", (8, 4096, 4096), {"block_size": 32}, "streamed"),
        ("gfx950", (9, 4096, 4096), {"block_size": 32}, "in the loop"),
        ("gfx950", (4096, 4096, 4096), {}, "in panels"),
        ("sm_80", (1024, 4096, 4096), {"transpose": False}, "in panels"),
        ("sm_80", (1024, 4096, 4096), {"batch_invariant": True, "transpose": False}, "in the loop"),
        ("gfx1201", (1, 4096, 4096), {"batch_invariant": True}, "in the loop"),
        ("gfx1201", (999, 4096, 4097), {"batch_invariant": True}, "streamed"),
    ],
)
def test_where_a_4bit_product_goes(arch, shape, options, route):
    plan = wf.plan("gemm4", shape, arch=arch, **options)
    in_family = "in panels" if "panel_n" in plan.parameters else "in the loop"
    assert (in_family if "tile_k" in plan.parameters else "streamed") == route


@pytest.mark.parametrize(
    ("op", "shape", "options"),
    [
        ("gemm", (2**31 - 2**16, 16, 8), {}),
        ("gemm", (1, 2**31 - 2**16, 8), {}),
        ("gemm", (8, 8, 2**31 - 2**16), {}),
        ("gemm", (1, 1, 1), {"batches": 2**29}),
        ("grouped", (2**31 - 2**16, 8, 8), {"groups": 4096}),
        ("grouped", (2048, 4096, 2**30), {"groups": 4096, "ragged": "k", "layout": "tn"}),
    ],
)
def test_the_largest_products_have_plans(op, shape, options):
    assert 0 < wf.plan(op, shape, arch="sm_90", **options).workgroups < 2**31
    on_amd = wf.plan(op, shape, arch="gfx942", **options)
    assert 0 < on_amd.workgroups * on_amd.threads < 2**32


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"layout": "nx"}, "layout is 'nx'"),
        ({"groups": 0}, "groups is 0"),
        ({"groups": 4097}, "4097 groups"),
        ({"ragged": "rows"}, "ragged is 'rows'"),
        ({"ragged": "k", "four_bit": True}, "ragged is K, but with 4-bit experts"),
        ({"shape": (1, 2)}, "grouped takes M, N and K"),
        ({"op": "gemm", "shape": (1, 1, 2**31)}, "K is 2147483648"),
    ],
)
def test_a_bad_problem_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        wf.plan(**{"op": "grouped", "shape": (1, 2, 3)} | arguments)


def test_each_call_logs_its_plan():
    code = (
        "import numpy, wavefit as wf; a = numpy.ones((2, 8), 'e'); b = numpy.ones((8, 3), 'e')\n"
        "wf.gemm(a, b); wf.grouped_gemm(a, b, numpy.array([8], 'i')); wf.gemm_list([a], [b])"
    )
    assert [
        line.split(" fp16 on cpu")[0]
        for line in run_python(code, WAVEFIT_LOG="1").stderr.splitlines()
    ] == [
        "wavefit: gemm [2, 3, 8]",
        "wavefit: grouped [2, 3, 8]",
        "wavefit: gemm_list [1, 2, 3, 8]",
    ]


def test_skipping_candidates_by_their_floor_changes_no_plan():
    """A trial estimates every candidate."""
    draws = random.Random(0)
    for _ in range(3000):
        op = draws.choice(["gemm", "scaled", "gemm4"])
        shape = [draws.randint(1, 2 ** draws.randint(2, 11)) for _ in "mnk"]
        shape[1:] = (size * draws.choice([1, 32, 32]) for size in shape[1:])
        options = {
            "gemm": {
                "layout": draws.choice(["nt", "nn", "tn"]),
                "batches": draws.choice([1, 1, 3]),
            },
            "scaled": {"dtype": "fp8", "scaling": draws.choice(["row", "128x128"])},
            "gemm4": {"transpose": draws.random() < 0.5},
        }[op]
        plan = partial(wf.plan, op, shape, arch="sm_90", **options)
        assert plan() == Trial().run(plan), (op, shape, options)
