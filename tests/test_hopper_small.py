"""Hopper's kernel for small products: where the planner takes it, and each of its instances."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from offers import candidates, one_of_each, run_candidate, settings_of
from products import HALVES, LAYOUTS, Draws, check_gemm, run_cases
from scaled import OCP, check_scaled

import wavefit as wf
from wavefit._tuning import Trial

EPILOGUES = [
    {},
    {"bias_dtype": torch.float32},
    {"accumulate": True},
    {"accumulate": True, "bias_dtype": torch.bfloat16, "out_dtype": torch.float32},
    {"out_order": "t", "bias_dtype": torch.float16},
    {"out_order": "t", "accumulate": True},
]


def plan(shape, op="gemm", **options):
    return wf.plan(op, shape, arch="sm_90", **options)


def is_small(row):
    return "hopper_small" in row.kernel


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((256, 2304, 768), {}),
        ((16, 4096, 8), {}),
        ((16, 16, 64), {"batches": 16384}),
        ((512, 2048, 2048), {"op": "scaled", "dtype": "fp8", "scaling": "tensor"}),
    ],
)
def test_a_small_product_is_one_launch_of_it(shape, options):
    found = plan(shape, **options)
    assert is_small(found)
    assert found.workspace_bytes == 0


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((256, 2301, 768), {}),
        ((256, 2304, 768), {"op": "grouped", "groups": 4}),
        ((256, 2304, 768), {"op": "scaled", "dtype": "fp8", "scaling": "block"}),
    ],
)
def test_it_is_not_offered_what_it_cannot_run(shape, options):
    assert not any(map(is_small, candidates(lambda: plan(shape, **options))))


@given(shape=st.tuples(*[st.integers(1, 300)] * 3), layout=st.sampled_from(LAYOUTS), data=st.data())
def test_its_tiles_cover_the_output_and_fit_the_card(shape, layout, data):
    m, n, k = (8 * size for size in shape)

    def call():
        return plan((m, n, k), layout=layout)

    row = data.draw(st.sampled_from([row for row in candidates(call) if is_small(row)]))
    found, settings = Trial(row.kernel, row.settings).run(call), settings_of(row)
    tiles_m, tiles_n = -(-m // settings["tile_m"]), -(-n // settings["tile_n"])
    assert found.workgroups <= tiles_m * tiles_n
    assert (found.workgroups < tiles_m * tiles_n) == settings["persistent"]
    assert tiles_m % settings["cluster_m"] == tiles_n % settings["cluster_n"] == 0
    assert (found.shared_bytes + 1024) * settings["per_unit"] <= 228 * 1024


def by(*names):
    def kind(row):
        values = settings_of(row) | {"kernel": row.kernel}
        return tuple(values[name] for name in names) if is_small(row) else None

    return kind


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_every_instance_is_right_either_way_round():
    draws, cases, kind = (
        Draws("small"),
        [],
        by("kernel", "swapped", "per_unit", "tile_k", "persistent"),
    )
    for dtype, layout, epilogue in itertools.product(HALVES, LAYOUTS, EPILOGUES):
        options = {"dtype": dtype, "layout": layout, "fits": ["padded"] * 3, **epilogue}
        cases += one_of_each(kind, draws, check_gemm, 520, 744, 715, **options)
    for dtypes in [*itertools.product(OCP, OCP), (torch.int8, torch.int8)]:
        for scaling, fast_accum, preshuffled in itertools.product(
            ("row", "tensor"), (False, True), (False, True)
        ):
            options = {"dtypes": dtypes, "scaling": scaling, "fast_accum": fast_accum}
            options |= {"preshuffled": preshuffled, **draws.choice(EPILOGUES)}
            cases += one_of_each(kind, draws, check_scaled, 520, 744, 1040, **options)
    assert len({arguments[0].kernel for arguments, _ in cases}) == 50
    run_cases(run_candidate, cases)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_cluster_multicasts_more_k_blocks_than_it_has_stages(layout):
    kind = by("cluster_m", "cluster_n", "swapped", "tile_k")
    cases = one_of_each(kind, Draws(layout), check_gemm, 760, 760, 4104, layout=layout)
    assert len(cases) > 2 * 24
    run_cases(run_candidate, cases)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_short_sides_and_batches_read_nothing_beyond_them(layout):
    draws, cases, kind = Draws(layout), [], by("tile_k", "swapped", "per_unit", "persistent")
    for m, n, k in itertools.product((1, 24, 200), (8, 40, 136), (5, 8, 17, 40, 72)):
        options = {"layout": layout, "fits": ["padded"] * 3, "batch": draws.choice([(), (700,)])}
        cases += one_of_each(kind, draws, check_gemm, m, n, k, **options, **draws.choice(EPILOGUES))
    assert {settings_of(arguments[0])["tile_k"] for arguments, _ in cases} >= {16, 32, 64}
    run_cases(run_candidate, cases)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_workgroup_takes_tiles_of_several_rows_columns_and_batches(layout):
    draws, cases = Draws(layout), []
    names = by("kernel", "cluster_m", "cluster_n", "per_unit")
    for (batch, m, n, k), epilogue in zip(
        [((), 3000, 3064, 200), ((37,), 500, 504, 136), ((70000,), 16, 24, 16)] * 2,
        EPILOGUES,
        strict=True,
    ):
        options = {"layout": layout, "fits": ["padded"] * 3, "batch": batch, **epilogue}
        cases += one_of_each(
            lambda row: names(row) if settings_of(row).get("persistent") else None,
            draws,
            check_gemm,
            m,
            n,
            k,
            **options,
        )
    assert len(cases) > 20
    run_cases(run_candidate, cases)
