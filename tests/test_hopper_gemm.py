"""The Hopper main loop: what its planner chooses, and every kernel in each way it is dealt work."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from offers import candidates, each_offer, one_of_each, run_candidate, settings_of
from products import HALVES, LAYOUTS, Draws, assert_matmul, check_gemm, check_grouped, run_cases
from scaled import OCP, check_scaled

import wavefit as wf
from support import assert_same_bits, random_weight
from wavefit._tuning import Trial


def plan(shape, op="gemm", **options):
    return wf.plan(op, shape, arch="sm_90", **options)


@given(shape=st.tuples(*[st.integers(1, 20_000)] * 3), layout=st.sampled_from(LAYOUTS))
def test_every_workgroup_is_resident_at_once(shape, layout):
    found = plan(shape, layout=layout)
    assert found.kernel.startswith("gemm_hopper")
    assume("small" not in found.kernel)
    per_unit = 2 if "narrow" in found.kernel else 1
    assert found.workgroups <= 132 * per_unit
    cluster = found.parameters["splits" if found.parameters["joined"] else "cluster"]
    assert found.workgroups % cluster == 0
    assert cluster <= 8
    assert (found.shared_bytes + 1024) * per_unit <= 228 * 1024


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (2048, 14336), (18944, 3584)])
def test_few_tokens_keep_enough_loads_in_flight(n, k):
    for m in (1, 16, 100):
        found = plan((m, n, k))
        assert found.workgroups * found.shared_bytes >= 6e6  # two microseconds of memory's rate


def test_a_nearly_empty_last_wave_is_split_and_the_rest_is_not():
    found = plan((256 * 67, 256, 16384)).parameters
    assert found["splits"] > 1
    assert 0 < found["split_tiles"] < 67


@pytest.mark.parametrize(("layout", "n", "k"), [("nt", 8192, 4099), ("nn", 8191, 4096)])
def test_an_unaligned_weight_is_realigned_for_few_tokens_and_copied_for_many(layout, n, k):
    few, many = (plan((m, n, k), layout=layout) for m in (16, 8192))
    assert "realigned" in few.kernel
    assert few.workspace_bytes < n * k // 4
    assert "realigned" not in many.kernel


@pytest.mark.parametrize("rows", [8, 15, 16])
def test_realigning_needs_a_stored_row_in_every_phase(rows):
    for shape, layout in (((8, rows, 4099), "nt"), ((8, 14335, rows), "nn")):
        trial = Trial()
        trial.run(partial(plan, shape, layout=layout))
        assert any("realigned" in row.kernel for row in trial.candidates()) == (rows == 16)


@pytest.mark.parametrize("tokens", [1, 2, 64])
def test_unaligned_experts_are_not_all_copied_for_a_few_tokens(tokens):
    assert "realigned" in plan((tokens, 5632, 2047), "grouped", groups=8).kernel


@pytest.mark.parametrize("transpose", [True, False])
def test_an_unaligned_4bit_weight_is_never_decoded_into_the_workspace(transpose):
    found = plan((128, 14335, 14335), "gemm4", transpose=transpose)
    assert "shifted" in found.kernel
    assert "panel_n" not in found.parameters


@pytest.mark.parametrize("scaling", ["row", "128x128"])
def test_few_tokens_of_fp8_need_one_kernel_and_no_workspace(scaling):
    found = plan((24, 4096, 8192), "scaled", dtype="fp8", scaling=scaling)
    assert found.workgroups >= 64
    assert found.workspace_bytes == 0


def test_fast_accum_starts_where_arithmetic_matters_unless_all_rows_must_agree():
    def kernel(m, **options):
        return plan((m, 4096, 8192), "scaled", dtype="fp8", fast_accum=True, **options).kernel

    assert "promoting" in kernel(64)
    assert "promoting" not in kernel(65)
    assert "promoting" not in kernel(64, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("k", [28672, 53248])
def test_fast_accum_keeps_to_its_limit_however_long_k_is(k):
    options = {"fast_accum": True, "batch_invariant": True}
    assert ("promoting" in plan((192, 256, k), "scaled", dtype="fp8", **options).kernel) == (
        k > 28672
    )
    check_scaled("cuda", 192, 256, k, dtypes=OCP[:1] * 2, **options)


def test_an_odd_output_alone_costs_no_copy():
    assert plan((4096, 50257, 1600), batch_invariant=True).workspace_bytes <= 256


@pytest.mark.parametrize(
    ("ragged", "layout", "loop"),
    [("m", "nt", "hopper"), ("m", "nn", "hopper"), ("k", "tn", "hopper"), ("n", "nt", "hopper"),
     ("m", "tn", "portable"), ("k", "nt", "portable"), ("n", "nn", "portable")],
)  # fmt: skip
def test_a_ragged_axis_that_is_contiguous_takes_the_portable_loop(ragged, layout, loop):
    found = plan((4096, 2048, 1024), "grouped", groups=8, ragged=ragged, layout=layout)
    assert ("hopper" in found.kernel) == (loop == "hopper")


def kind(row):
    """Each persistent kernel, with and without each of its settings."""
    settings = settings_of(row)
    if "joined" not in settings:
        return None
    rows = settings["tile_n" if settings["swapped"] else "tile_m"]
    ways = [settings[name] for name in ("swapped", "per_unit", "joined")]
    return row.kernel, rows, settings["splits"] > 1, *ways


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_every_kernel_is_right_in_every_way_that_it_is_dealt_work():
    draws, cases = Draws("hopper"), []
    epilogues = [
        {},
        {"bias_dtype": torch.float32},
        {"accumulate": True},
        {"accumulate": True, "out_dtype": torch.float32},
    ]
    for dtype in HALVES:
        for layout in LAYOUTS:
            common = {"dtype": dtype, "layout": layout}
            for fit in ("padded", "odd"):
                fits = {"fits": (fit, fit, draws.choice(["padded", "odd"]))}
                options = common | fits | draws.choice(epilogues)
                cases += one_of_each(kind, draws, check_gemm, 1130, 2200, 715, **options)
            if layout[0] == "n":
                for (sizes, ragged), shape in itertools.product(
                    (([0, 3, 290, 17, 128], "m"), ([1], None)), ((300, 1184, 992), (90, 1181, 999))
                ):
                    options = common | {"weight": draws.weight()} | draws.choice(epilogues)
                    cases += one_of_each(
                        kind, draws, check_grouped, ragged, sizes, *shape, **options
                    )
    for dtypes in [*itertools.product(OCP, OCP), (torch.int8, torch.int8)]:
        for scaling in ("row", "block"):
            options = {"dtypes": dtypes, "scaling": scaling, "fast_accum": True}
            options |= {"preshuffled": draws.random() < 0.5} | draws.choice(epilogues)
            cases += one_of_each(kind, draws, check_scaled, 530, 2200, 1040, **options)
    assert len({arguments[0].kernel for arguments, _ in cases}) == 68
    run_cases(run_candidate, cases)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("preshuffled", [False, True])
def test_every_width_promotes(scaling, preshuffled):
    def is_whole(row):
        return {"splits=1", "per_unit=1"} <= set(row.settings.split())

    options = {"dtypes": OCP[:1] * 2, "scaling": scaling, "preshuffled": preshuffled}
    ran = each_offer(is_whole, check_scaled, 300, 600, 800, **options)
    assert len(ran) > 30


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_cluster_of_every_size_joins_its_parts(dtype):
    options = {"dtypes": (dtype, dtype), "bias_dtype": torch.float32}
    ran = each_offer(lambda row: "joined=1" in row.settings, check_scaled, 40, 150, 7168, **options)
    assert {settings_of(row)["splits"] for row in ran} == set(range(2, 9))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize("fit", ["tight", "odd", "shifted"])
def test_realigning_takes_nothing_from_beyond_a_row_or_a_batch(layout, fit):
    options = {"layout": layout, "fits": ("padded", fit, "tight"), "batch": (3,)}
    for n, k in ((17, 19), (131, 33), (201, 573)):
        ran = each_offer(lambda row: "realigned" in row.kernel, check_gemm, 20, n, k, **options)
        assert ran


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("fit", ["tight", "odd", "shifted"])
def test_wide_tiles_store_every_element_of_unaligned_lines_and_no_other(fit):
    def is_wide(row):
        return "wide" in row.kernel and "splits=1" in row.settings.split()

    options = {"fits": ("padded", "padded", fit), "bias_dtype": torch.float32}
    for m, n in ((3, 5), (70, 33), (131, 263), (290, 65)):
        assert each_offer(is_wide, check_gemm, m, n, 72, **options)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("groups", [9, 40])
def test_groups_whose_tiles_come_from_the_counter_each_get_every_tile(groups):
    sizes = [[2000, 0, 1, 130, 700][group % 5] for group in range(groups)]
    shape = 2048, 1536, sum(sizes)
    found = wf.plan("grouped", shape, groups=groups, ragged="k", layout="tn")
    assert found.parameters["dynamic"] == 1
    check_grouped("cuda", "k", sizes, *shape, layout="tn")


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (8200, 3000, 2056)])
def test_products_that_share_the_card_give_the_same_bits_as_alone(shape):
    m, n, k = shape
    assert wf.plan("gemm", shape).parameters["dynamic"] == 1
    a, w = (torch.randn(rows, k, device="cuda").bfloat16() for rows in (m, n))
    alone, results = wf.gemm(a, w.t()), []
    assert_matmul(alone, a, w.t())
    torch.cuda.synchronize()
    for stream in [torch.cuda.Stream() for _ in range(3)] * 3:
        with torch.cuda.stream(stream):
            results.append(wf.gemm(a, w.t()))
    torch.cuda.synchronize()
    for result in results:
        assert_same_bits(result, alone)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("four_bit", [False, True])
def test_no_tile_or_order_of_operands_changes_an_unsplit_sum(four_bit):
    a = torch.randn(300, 1056, device="cuda").bfloat16()
    w = torch.randn(1056, 1184, device="cuda").bfloat16()
    q = random_weight(w.shape, "cuda")

    def call():
        if four_bit:
            return wf.gemm_4bit(a, q, transpose=False)
        return wf.gemm(a, w)

    offers = [
        row
        for row in candidates(call)
        if settings_of(row).get("splits", 1) == 1 and "hopper" in row.kernel
    ]
    expected = Trial("", "splits=1").run(call)
    assert len(offers) > 30
    for row in offers:
        assert_same_bits(Trial(row.kernel, row.settings).run(call), expected)
