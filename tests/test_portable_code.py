"""The portable GEMM's compiled AMD code and its LDS layouts, held against the simulator."""

import re
from collections import Counter

import pytest
from lds_table import IMAGE, VARIANTS, one_step, simulate
from portable_kernels import PORTABLE, instances

import wavefit as wf
from disassembly import kernels, weigh
from support import AMD_TARGETS, HIP_BUILDS, NATIVE, if_built, needs_hip_build
from wavefit._disassembly import resources, steady_loop, step_loops
from wavefit.cli import main

GENERIC = {"gfx1100": ["gfx11-generic"], "gfx1201": ["gfx12-generic"]}


def compiled(build):
    """Other files test the large and the swizzled kernels."""
    paths = NATIVE.glob(f"hip/gemm_portable_*.{build}.hsaco")
    found = {name: listing for path in paths for name, listing in kernels(path).items()}
    return {name: code for name, code in found.items() if not re.search("large|swizzled", name)}


def counted(loop):
    """By the simulator's mnemonics."""
    names = Counter(i.mnemonic for i in loop)
    # Only the waits for direct copies are the kernel's own.
    if any("_lds_" in name for name in names):
        names.update(f"s_waitcnt {i.operands}" for i in loop if "vmcnt" in i.operands)
    return names


def essence(counts):
    """What stays the same if the compiler merges LDS accesses."""
    kept = Counter()
    for name, count in counts.items():
        kept.update({key: count * weight for key, weight in weigh(name).items()})
        if re.search("mfma|wmma|_lds_|vmcnt|ds_write|ds_store", name):
            kept[name] += count
    return +kept


@needs_hip_build
@pytest.mark.parametrize("target", [if_built(target) for target in AMD_TARGETS])
def test_a_simulated_step_is_one_turn_of_the_compiled_loop(target):
    builds = [compiled(build) for build in HIP_BUILDS & {target, *GENERIC.get(target, [])}]
    assert all(build.keys() == {one.name for one in instances(target)} for build in builds)
    for one in instances(target):
        if one.dtype != "bf16" or one.kind not in ("", "checked"):
            continue
        shorter, longer = (
            Counter(one.run(target, depth, edges=False).instructions) for depth in (192, 256)
        )
        added = essence(longer - shorter)
        turns = added["barriers"]  # of all waves together
        for build in builds:
            found = essence(counted(steady_loop(build[one.name])))
            assert {name: count * turns for name, count in found.items()} == added, one.name


@needs_hip_build
@pytest.mark.parametrize("target", [if_built(target) for target in AMD_TARGETS])
def test_a_loop_finishes_its_lds_accesses_before_its_barrier(target):
    steady = [loop for listing in compiled(target).values() for loop in step_loops(listing)]
    assert len(steady) >= 16
    for loop in steady:
        barrier = next(i for i, one in enumerate(loop) if one.mnemonic.startswith("s_barrier"))
        lines = [f"{i.mnemonic} {i.operands}" for i in loop[barrier:] + loop[:barrier]]
        latest = [line for line in lines if re.match(r"ds_|.*lgkmcnt\(0\)|s_wait_dscnt 0x0", line)][
            -1
        ]
        assert latest.startswith("s_wait")


@needs_hip_build
def test_gfx950_copies_straight_to_lds_and_leaves_a_stage_in_flight():
    shipped = {
        name: code
        for name, code in compiled("gfx950").items()
        if re.search("wide|square_.._[cbf]", name)
    }
    assert len(shipped) == 24
    for name, listing in (shipped | kernels(IMAGE)).items():
        copies = 4 if "square" in name else 6
        wanted = {"global_load_lds_dwordx4": copies, f"s_waitcnt vmcnt({copies})": 1}
        loops = [counted(loop) for loop in step_loops(listing)]
        assert len(loops) >= (3 if "checked" in name else 1), name
        for counts in loops:
            memory = {
                key: n for key, n in counts.items() if re.search("global_|ds_write|vmcnt", key)
            }
            assert memory == wanted, name


@needs_hip_build
@pytest.mark.parametrize("variant", VARIANTS)
def test_padded_layouts_have_no_conflicts_with_the_reads_that_were_compiled(variant):
    kernel = f"padded_{variant}"
    assert simulate(kernel, 2)["bank_conflicts"] == 0
    mfma, k_width, layout = variant.split("_", 2)
    read = "ds_read_b64_tr_b16" if layout == "transposed" else f"ds_read_b{16 * int(k_width)}"
    multiply = f"v_mfma_f32_{mfma}x{mfma}x{512 // int(mfma)}_bf16"
    found, simulated = (
        {name: n for name, n in counts.items() if re.search("ds_|mfma|vmcnt|barrier", name)}
        for counts in (counted(steady_loop(kernels(IMAGE)[kernel])), one_step(kernel))
    )
    assert found == simulated
    assert {name for name in found if re.match("ds_|v_", name)} == {read, multiply}
    used = resources(IMAGE)[kernel]
    assert used["vgpr_spill_count"] == used["sgpr_spill_count"] == 0


@pytest.mark.parametrize("layout", ["k_contiguous", "transposed"])
def test_padding_without_the_reordering_has_conflicts(layout):
    step = one_step(f"unordered_16_8_{layout}")
    assert step["bank_conflicts"] >= sum(n for name, n in step.items() if "ds_read" in name)


def test_the_planner_pads_tiles_of_16_kb_and_swizzles_smaller_ones():
    def paddings(arch, m):
        parameters = wf.plan("gemm", (m, 8192, 4096), arch=arch).parameters
        return parameters["padding_a"], parameters["padding_b"]

    assert paddings("gfx950", 4096) == (32, 32)
    assert paddings("gfx950", 16) == (0, 32)
    assert paddings("gfx942", 4096) == (0, 0)


def test_a_plan_draws_its_layouts_and_banks(capsys):
    assert main(["plan", "gemm", "16x8192x4096", "--arch", "gfx950", "--draw"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "1056 8 1 17 33 49 65 81 97 113" in lines  # b's second chunk
    assert "384 32 3 3 2 1 0 7 6 5 4" in lines  # a's fourth row
    for arch in [*AMD_TARGETS, "sm_80"]:
        plan = wf.plan("gemm", (4096, 4096, 4096), arch=arch, layout="nn")
        assert PORTABLE.match(plan.kernel)
        assert plan.draw().count(": 0 conflicts") == 2
    with pytest.raises(ValueError, match=r"kernel is 'transpose.*portable GEMM"):
        wf.plan("transpose", (64, 64), arch="gfx950").draw()
