"""The scaled main loop of sm_80 and AMD: every kernel, its plans, and its compiled code."""

import itertools
import re
from collections import Counter
from functools import cache, partial

import pytest
import torch
from products import HALVES
from scaled import check_scaled, elements, fp8_types, scales_for

import wavefit as wf
from disassembly import kernels
from support import (
    AMD_TARGETS,
    NATIVE,
    TARGETS,
    assert_same_bits,
    if_built,
    needs_hip_build,
    run_python,
)
from wavefit._disassembly import resources, step_loops
from wavefit._tuning import Trial

PRELOADS = [0, 2, 4, 8]
DEEPSEEK = (7168, 18432)


def forms(place):
    """The operands' types and scalings that have kernels of their own."""
    pairs = [*itertools.product(fp8_types(place), repeat=2), (torch.int8, torch.int8)]
    return [*itertools.product(pairs, ["row", "block"]), *(((t, t), "row") for t in HALVES)]


@cache
def instances(place, dtypes, scaling, prefix="gemm_scaled"):
    """The settings of each such kernel that is offered, by its name."""
    a, w = (elements((16, 256), dtype, "cpu") for dtype in dtypes)
    scales = scales_for(a, scaling, 1)[0], scales_for(w, scaling, 128)[0]
    trial = Trial()
    with wf.simulate(place):
        trial.run(lambda: wf.scaled_gemm(a, wf.preshuffle(w), *scales))
    return {
        row.kernel: {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", row.settings)}
        for row in trial.candidates()
        if row.kernel.startswith(prefix)
    }


def code_objects(target):
    return NATIVE.glob(f"hip/gemm_scaled*.{target}.hsaco")


def compiled(target):
    return {
        name: listing
        for path in code_objects(target)
        for name, listing in kernels(path).items()
        if name.startswith("gemm_scaled")
    }


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_is_right_and_has_no_bank_conflicts(target):
    """Three steps, of which one is short, pass through all of a kernel's code."""
    seen = set()
    for dtypes, scaling in forms(target):
        for kernel, tile in instances(target, dtypes, scaling).items():
            shape = tile["tile_m"] - 3, tile["tile_n"] - 4, 2 * tile["tile_k"] + 37
            options = {"dtypes": dtypes, "scaling": scaling, "bias_dtype": torch.float32}
            options |= {
                "fits": ("padded",) * 3,
                "preshuffled": tile["tile_m"] != 32 or dtypes[0] in HALVES,
            }
            with wf.simulate(target) as report:
                Trial(kernel, "splits=1").run(partial(check_scaled, "cpu", *shape, **options))
            assert report.kernels[-1] == kernel
            assert report.bank_conflicts == 0, kernel
            seen.add(kernel)
    assert len(seen) == {"gfx950": 77, "gfx942": 29, "gfx1201": 27}.get(target, 25)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_every_sliced_kernel_is_right_and_has_no_bank_conflicts(target):
    """Its waves get from no K blocks to four, of which one is short."""
    seen = []
    for dtypes, scaling in forms(target):
        for kernel, tile in instances(target, dtypes, scaling, "gemm_sliced").items():
            k = [165, 1200, 2500, 3237][len(seen) % 4]
            options = {"dtypes": dtypes, "scaling": scaling, "bias_dtype": torch.float32}
            options |= {"fits": ("padded",) * 3, "preshuffled": len(seen) % 3 > 0}
            options |= {"out_order": "nt"[len(seen) % 2], "accumulate": len(seen) % 5 == 0}
            shape = tile["tile_m"] - 3, tile["tile_n"] + 7, k
            with wf.simulate(target) as report:
                Trial(kernel).run(partial(check_scaled, "cpu", *shape, **options))
            assert report.kernels[-1] == kernel
            assert report.bank_conflicts == 0, kernel
            seen.append(kernel)
    assert len(seen) == 18


@pytest.mark.gpu
def test_every_kernel_is_right_on_a_card():
    arch = wf.plan("gemm", (1, 1, 1)).arch
    if arch not in TARGETS:
        pytest.skip(f"{arch} is not a simulated target; WAVEFIT_ARCH=sm_80 plans as one")
    for dtypes, scaling in forms(arch):
        for kernel in instances(arch, dtypes, scaling):
            for k, splits in [(1061, 1), (2048, 1), (2000, 2)]:
                options = {"dtypes": dtypes, "scaling": scaling, "fits": ("padded",) * 3}
                options["preshuffled"] = splits == 1 or dtypes[0] in HALVES
                Trial(kernel, f"splits={splits}").run(
                    partial(check_scaled, "cuda", 300, 700, k, **options)
                )


@pytest.mark.parametrize("target", TARGETS)
def test_split_tiles_and_whole_ones_share_a_launch(target):
    e4m3 = fp8_types(target)[0]
    for dtype, scaling, order in [
        (e4m3, "block", "n"),
        (e4m3, "row", "t"),
        (torch.int8, "row", "t"),
    ]:
        options = {"dtypes": (dtype, dtype), "scaling": scaling, "out_order": order}
        options |= {"bias_dtype": torch.bfloat16, "accumulate": True}
        with wf.simulate(target, compute_units=2) as report:
            Trial(settings="tile_m=32 splits=2").run(
                partial(check_scaled, "cpu", 9, 260, 656, **options)
            )
        assert report.kernels[-1] == "gemm_join"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_every_tile_adds_in_the_same_order(target, scaling):
    """Their steps differ in depth, and batch_invariant leaves the planner free to take any."""
    dtype = fp8_types(target)[0]
    a, w = elements((3, 656), dtype, "cpu"), elements((20, 656), dtype, "cpu")
    operands = a, wf.preshuffle(w), scales_for(a, scaling, 1)[0], scales_for(w, scaling, 128)[0]
    call = partial(wf.scaled_gemm, *operands, batch_invariant=True, out_dtype=torch.float32)
    names = [name for name in instances(target, (dtype, dtype), scaling) if "preload" not in name]
    with wf.simulate(target):
        first, *others = (Trial(name).run(call) for name in names)
    assert len(others) >= 2
    for y in others:
        assert_same_bits(y, first)


@pytest.mark.parametrize("target", TARGETS)
def test_rows_past_the_last_group_are_zero_whatever_their_scales(target):
    dtype = fp8_types(target)[0]
    a, w = elements((6, 256), dtype, "cpu"), elements((1, 16, 256), dtype, "cpu")
    for scaling in ("row", "block"):
        scale_a, scale_b = scales_for(a, scaling, 1)[0], scales_for(w, scaling, 128)[0]
        scale_a[4:] = torch.nan
        with wf.simulate(target):
            y = wf.grouped_gemm(a, w.mT, torch.tensor([4]).int(), scale_a=scale_a, scale_b=scale_b)
        assert y[:4].ne(0).all()
        assert y[4:].eq(0).all()


@pytest.mark.parametrize("target", TARGETS)
def test_16_bit_tokens_that_are_transposed_are_copied(target):
    with wf.simulate(target) as report:
        check_scaled("cpu", 24, 20, 72, dtypes=(torch.float16,) * 2, layout="tn")
    assert report.kernels[-2] == "gemm_repack"


@pytest.mark.parametrize("arch", [*TARGETS, "sm_86", "sm_120"])
@pytest.mark.parametrize("dtype", ["fp8", "int8", "bf16"])
def test_plans_fill_the_card_and_need_room_only_for_partial_sums(arch, dtype):
    for m in (1, 8, 9, 16, 33, 64, 256, 4096):
        plan = wf.plan("scaled", (m, *DEEPSEEK), dtype, arch=arch)
        tile = plan.parameters
        if m <= 8 and dtype != "bf16" and arch.startswith("sm_"):
            assert plan.kernel == {"fp8": "gemm8_e4m3", "int8": "gemm8_int8"}[dtype]
            assert (tile["tile_m"], tile["tile_n"]) == (8, 16)
            assert (plan.workgroups, plan.workspace_bytes) == (DEEPSEEK[0] // 16, 0)
            continue
        assert plan.kernel.startswith(("gemm_scaled", "gemm_sliced"))
        assert min(m, 64) / 4 <= tile["tile_m"] <= max(2 * m, 32)
        in_one_launch = m <= 64 and arch.startswith("gfx")
        units = {"gfx942": 304, "gfx950": 256}.get(arch, 64)
        assert plan.workgroups >= units * (0.5 if in_one_launch else 0.7)
        parts = tile["splits"] * tile["split_tiles"]
        assert plan.workspace_bytes <= 4 * tile["tile_m"] * tile["tile_n"] * parts + 16


def test_only_gfx950_takes_the_published_preloads():
    def preloads(arch, m):
        plan = wf.plan("grouped", (8 * m, 4864, 8192), "fp8", groups=8, arch=arch)
        assert any("FlyDSL" in reason for reason in plan.reasons) == (arch == "gfx950")
        return plan.parameters["dsrd_preload"], plan.parameters["dvmem_preload"]

    assert [preloads("gfx950", m) for m in (8, 100)] == [(2, 2), (4, 4)]
    assert [preloads("gfx942", m) for m in (8, 100)] == [(2, 9), (2, 2)]


@pytest.mark.subprocess
def test_a_users_table_changes_the_preloads(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("arch,op,tile,settings\ngfx950,scaled,16x128x256,dsrd_preload=8")
    code = """import wavefit
print(wavefit.plan("scaled", (16, 32768, 4096), "int8", arch="gfx950").kernel)"""
    assert run_python(code, WAVEFIT_TUNING=str(path)).stdout == "gemm_scaled_m16_int8_preload8\n"


def tally(mnemonics):
    kinds = {
        "loads": "global_load_(dwordx4|b128)",
        "reads": "ds_(read|load)_b128",
        "products": "v_(mfma|wmma)",
    }
    return Counter(
        kind for name in mnemonics for kind, pattern in kinds.items() if re.match(pattern, name)
    )


@needs_hip_build
def test_the_preloads_set_what_comes_before_the_first_mfma_on_gfx950():
    built, checked = compiled("gfx950"), 0
    for dtypes, scaling in forms("gfx950"):
        for kernel, tile in instances("gfx950", dtypes, scaling).items():
            (loop,) = step_loops(built[kernel])
            mnemonics = [instruction.mnemonic for instruction in loop]
            early = tally(itertools.takewhile(lambda name: "mfma" not in name, mnemonics))
            both_steps = tally(mnemonics)
            own_reads = 2 if dtypes[0] in fp8_types("gfx950") else 1
            assert (early["loads"], early["reads"]) == (
                min(tile["dvmem_preload"], both_steps["loads"] // 2),
                min(own_reads + tile["dsrd_preload"], both_steps["reads"] // 2),
            ), kernel
            checked += 1
    assert checked == len(built)


@pytest.mark.parametrize("dtype", ["fp8", "int8", "bf16"])
def test_each_gfx950_tile_is_offered_with_every_preload(dtype):
    trial = Trial()
    trial.run(lambda: wf.plan("scaled", (64, 256, 256), dtype, arch="gfx950"))
    found = {
        tuple(map(int, re.findall(r"(?:tile_m|preload)=(\d+)", row.settings)))
        for row in trial.candidates()
        if re.match("gemm_scaled_m(?!256)", row.kernel)
    }
    assert found == {(m, preload, preload) for m in (16, 32, 64, 128) for preload in PRELOADS}


@needs_hip_build
@pytest.mark.parametrize("target", [if_built(target) for target in AMD_TARGETS])
def test_only_the_tokens_pass_through_lds_in_the_compiled_loop(target):
    built = compiled(target)
    fp8_instruction = {
        "gfx942": "v_mfma_f32_16x16x32_[bfp]+8_[bfp]+8",
        "gfx950": "v_mfma_f32_16x16x128_f8f6f4",
        "gfx1100": "v_wmma_f32_16x16x16_f16",
        "gfx1201": "v_wmma_f32_16x16x16_[bfp]+8_[bfp]+8",
    }[target]
    used = {name: entry for path in code_objects(target) for name, entry in resources(path).items()}
    for dtypes, scaling in forms(target):
        is_fp8 = dtypes[0] in fp8_types(target)
        for kernel, tile in instances(target, dtypes, scaling).items():
            (loop,) = step_loops(built[kernel])
            names = Counter(instruction.mnemonic for instruction in loop)
            threads = used[kernel]["max_flat_workgroup_size"]
            vectors = 2 * tile["tile_m"] * tile["tile_k"] * dtypes[0].itemsize // 16 // threads
            widened = is_fp8 and target == "gfx1100"
            assert names["ds_write_b128"] + names["ds_store_b128"] == vectors * (1 + widened), (
                kernel
            )
            assert names["s_barrier"] + names["s_barrier_wait"] == 2, kernel
            (multiply,) = (name for name in names if re.search("mfma|wmma", name))
            assert not is_fp8 or re.fullmatch(fp8_instruction, multiply), kernel


def test_grouped_gemms_take_the_preload_table_too():
    plan = wf.plan("grouped", (64, 4096, 4096), "fp8", groups=8, arch="gfx950")
    assert (plan.parameters["tile_m"], plan.parameters["dsrd_preload"]) == (16, 2)
