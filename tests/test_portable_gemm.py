"""The portable main loop in the simulator. On few units, small problems get the large tiles."""

import re

import pytest
import torch
from portable_kernels import PORTABLE, instances
from products import LAYOUTS, Draws, check_gemm, check_grouped, check_list, offsets, operand

import wavefit as wf
from support import TARGETS, assert_same_bits, random_weight
from wavefit._tuning import Trial

every_target = pytest.mark.parametrize("target", TARGETS)


def simulated(target, check, *arguments, units=1, **options):
    with wf.simulate(target, compute_units=units) as report:
        check("cpu", *arguments, **options)
    return report


def matrix_instructions(report):
    return sum(n for name, n in report.instructions.items() if re.search("mfma|wmma|HMMA", name))


@every_target
def test_every_instance_is_right_and_has_no_bank_conflicts(target):
    conflicts = {one.name: one.run(target, 256).bank_conflicts for one in instances(target)}
    assert {name: count for name, count in conflicts.items() if count} == {}


@every_target
def test_random_products_on_a_small_card(target):
    draws, seen = Draws(f"small card {target}"), set()
    for _ in range(10):
        sizes = draws.randint(100, 300), draws.size(300), draws.size(200)
        options = draws.options()
        seen.update(simulated(target, check_gemm, *sizes, units=2, **options).kernels)
    assert any("square" in name or "wide" in name for name in seen)


@every_target
@pytest.mark.parametrize("ragged", "mnk")
def test_groups_start_anywhere_in_every_layout(target, ragged):
    for layout in LAYOUTS:
        options = {"layout": layout, "fits": ["padded"] * 3, "tail": 5, "units": 2}
        report = simulated(target, check_grouped, ragged, [3, 0, 141, 70], 100, 90, 76, **options)
        assert len(report.kernels) == 1


@every_target
def test_a_depth_that_ends_within_a_vector_ignores_the_nans_beside_it(target):
    for layout in LAYOUTS:
        for k in (1, 63):
            report = simulated(target, check_gemm, 33, 70, k, layout=layout, fits=["padded"] * 3)
            assert len(report.kernels) == 1


@every_target
def test_few_rows_realign_the_weight_in_the_kernel(target):
    for layout in ("nn", "nt"):
        for fit in ("odd", "shifted"):
            options = {"layout": layout, "fits": ["padded", fit, "odd"], "units": 4}
            report = simulated(target, check_gemm, 3, 137, 601, **options)
            assert "realigning" in report.kernels[0]


@every_target
def test_only_edge_tiles_check_their_accesses(target):
    def guarded(sizes, **options):
        return simulated(target, check_grouped, "m", sizes, 0, 256, 64, **options).guarded_accesses

    assert guarded([256, 0, 256]) == 0
    assert guarded([256, 70, 256]) == guarded([256, 70, 0]) > 0
    assert guarded([256, 256], always_check=True) == 2 * guarded([256], always_check=True) > 0
    for ragged in "nk":
        assert (
            simulated(target, check_grouped, ragged, [256, 256], 256, 256, 64).guarded_accesses == 0
        )


@every_target
def test_whole_tiles_in_a_list_take_the_kernel_without_checks(target):
    entries = [((256, 128, 64), {}), ((256, 256, 128), {})]
    report = simulated(target, check_list, entries, units=2)
    assert "checked" not in report.kernels[-1]
    assert report.guarded_accesses == 0
    assert "checked" in simulated(target, check_list, [*entries, ((8, 128, 64), {})]).kernels[-1]


@every_target
def test_a_short_last_tile_skips_the_rows_it_lacks(target):
    whole, longer = (
        matrix_instructions(simulated(target, check_grouped, "m", [rows], 0, 128, 256))
        for rows in (512, 512 + 16)
    )
    assert whole < longer <= whole * (1 + 128 / 512)


@pytest.mark.parametrize("target", ["gfx950", "sm_80"])
def test_a_nearly_empty_last_wave_is_split(target):
    report = simulated(target, check_gemm, 8, 5 * 128, 2048, units=4, bias_dtype=torch.float32)
    assert report.kernels[-1] == "gemm_join"
    assert report.workgroups > 5


@every_target
def test_batch_invariant_bits_are_the_same_from_every_tile(target):
    a, b = (
        operand((256, 136), torch.bfloat16, "cpu"),
        operand((136, 128), torch.bfloat16, "cpu", "t"),
    )
    options = {"out_dtype": torch.float32, "batch_invariant": True}
    with wf.simulate(target, compute_units=1) as report:
        results = [wf.gemm(a[:m], b, **options)[0] for m in (1, 128, 256)]
    assert len(set(report.kernels)) >= 2
    for result in results[1:]:
        assert_same_bits(result, results[0])


@every_target
@pytest.mark.parametrize("shape", [(2, 96, 64), (2, 45, 37)])
def test_4bit_weights_are_decoded_to_the_bits_of_dequantize(target, shape):
    for dtype, nested, transpose in [(torch.bfloat16, True, True), (torch.float16, False, False)]:
        q = random_weight(shape, "cpu", dtype, nested=nested, block_size=32 if nested else 128)
        expected = wf.dequantize_4bit(q).mT if transpose else wf.dequantize_4bit(q)
        depth = expected.shape[1]
        identities = torch.eye(depth, dtype=dtype).repeat(2, 1)
        with wf.simulate(target, compute_units=1):
            y = wf.grouped_gemm(
                identities, q, offsets([depth, 2 * depth], "cpu"), transpose=transpose
            )
        assert torch.equal(y.view(expected.shape), expected)


@pytest.mark.parametrize("arch", [*TARGETS, "sm_86", "sm_89", "sm_100", "sm_120"])
def test_plans_fit_the_card(arch):
    limit = {"sm_80": 163, "sm_100": 227, "gfx950": 160}.get(
        arch, 99 if "sm" in arch else 64
    ) * 1024
    for shape in [(4096, 4096, 4096), (16, 28672, 4096), (4095, 4097, 4099), (65537, 32768, 8)]:
        for layout in LAYOUTS:
            plan = wf.plan("gemm", shape, arch=arch, layout=layout)
            assert PORTABLE.match(plan.kernel)
            assert 0 < plan.shared_bytes <= limit
    many = wf.plan("gemm", (1, 1, 8), arch=arch, batches=2**28)
    assert many.workgroups * many.threads < 2**32 or arch.startswith("sm")


@every_target
def test_the_planner_names_the_dimension_that_needs_checks(target):
    def reasons(op, *shape, **options):
        plan = wf.plan(op, shape, arch=target, **options)
        return plan.parameters["checked"], next(text for text in plan.reasons if "checks" in text)

    assert reasons("gemm", 4096, 4096, 4096)[0] == 0
    for axis, shape in zip("MNK", torch.eye(3, dtype=int) * 8 + 4096, strict=True):
        for layout in LAYOUTS:
            checked, text = reasons("gemm", *shape.tolist(), layout=layout)
            assert (checked, re.findall("[MNK] = ", text)) == (1, [f"{axis} = "])
        checked, text = reasons("grouped", 4096, 4096, 4096, groups=8, ragged=axis.lower())
        assert (checked, text.split(",")[0]) == (1, f"{axis} is ragged")


@every_target
def test_unaligned_operands_are_copied_only_where_arithmetic_is_the_limit(target):
    n, k = 28672, 4099
    for layout in ("nt", "nn"):
        few = wf.plan("gemm", (16, n + 1, k), arch=target, layout=layout)
        assert "realigning" in few.kernel
        assert few.workspace_bytes < n * k // 4
        assert (
            "realigning" not in wf.plan("gemm", (4096, n + 1, k), arch=target, layout=layout).kernel
        )


def test_a_count_of_compute_units_is_checked():
    for units in (0, 4097, 2**32 + 1):
        with pytest.raises(ValueError, match=f"compute_units is {units}, but"):
            wf.simulate("gfx950", compute_units=units).__enter__()


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@pytest.mark.parametrize(("layout", "k"), [("nt", 64), ("nt", 320), ("nn", 128), ("tn", 192)])
def test_the_large_tile(target, layout, k):
    trial = Trial("", "tile_m=256 tile_n=256")
    with wf.simulate(target, compute_units=1) as report:
        trial.run(lambda: check_gemm("cpu", 256, 512 if k == 64 else 256, k, layout=layout))
    assert "large" in report.kernels[0]
    assert report.bank_conflicts == 0
