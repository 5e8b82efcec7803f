"""What AMD's compiled loops allow, so that no compiler or change loses it unseen."""

import itertools
import json
import re

import pytest

import wavefit as wf
from disassembly import kernels
from support import NATIVE, if_built, needs_hip_build
from wavefit._disassembly import is_matrix, steady_loop, step_loops
from wavefit.cli import main
from wavefit.cli.arguments import Problem
from wavefit.cli.bounds import CARDS, bounds

pytestmark = needs_hip_build
CDNA = [if_built("gfx942"), if_built("gfx950")]


def bounds_of(arch, op, shape, **options):
    problem = Problem(op, shape, **options)
    return bounds(problem, problem.plan(arch))


def test_the_command_says_that_they_are_not_timings(capsys):
    assert main(["plan", "gemm", "8192x8192x8192", "--arch", "gfx950", "--bounds", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert "not timings" in found["bounds"]
    assert found["limit"] == "the matrix rate"
    assert found["cycles"]["matrix"] == 2 * 128 * 64 * 64 // 1024  # a wave's share of a K block
    assert found["waves_per_simd"] == 2
    assert found["loop_share"] == found["launch_share"] == 1


def test_only_amd_has_bounds(capsys):
    assert main(["plan", "gemm", "64x64x64", "--arch", "sm_90", "--bounds"]) == 2
    assert "--bounds needs --arch gfx942" in capsys.readouterr().err


@pytest.mark.parametrize("arch", [if_built(arch) for arch in CARDS])
def test_a_kernel_with_no_matrix_loop_still_has_its_registers(arch):
    found = bounds_of(arch, "transpose", (4096, 4096), dtype="int8")
    assert found["registers"] > 0
    assert "loop_share" not in found


def test_idle_units_and_padding_count():
    assert bounds_of("gfx950", "gemm", (4096, 4096 + 128, 4096))["launch_share"] < 1
    assert bounds_of("gfx950", "gemm", (4096 + 8, 4096, 4096))["loop_share"] < 1


@pytest.mark.parametrize("arch", CDNA)
@pytest.mark.parametrize("m", [1, 16, 32])
@pytest.mark.parametrize(
    ("options", "vector"),
    [
        ({}, 1.5),
        ({"nested": False}, 1.5),
        ({"code": "int4"}, 1.5),
        # With a scale for every 32 or 16 weights, applying it takes a VALU for each weight or more.
        ({"code": "mxfp4"}, 1.7),
        ({"code": "int4", "block_size": 32}, 2.6),
        ({"code": "nvfp4"}, 2.9),
    ],
)
def test_few_tokens_are_allowed_the_memory_rate(arch, m, options, vector):
    found = bounds_of(arch, "gemm4", (m, 28672, 4096), **options)
    tile = wf.plan("gemm4", (m, 28672, 4096), arch=arch, **options).parameters
    weights, loop = 4 * tile["tile_n"] // tile["row_warps"], found["loop"]  # of a lane in a turn
    assert found["limit"] == "the memory rate"
    assert found["launch_share"] >= 0.9
    assert loop["vector"] <= vector * weights
    assert loop["lds_reads"] <= 0.75 * weights
    assert loop["lds_writes"] == loop["drains"] == found["spills"] == 0


@pytest.mark.parametrize("arch", CDNA)
@pytest.mark.parametrize("code", ["nf4", "int4"])
def test_many_tokens_decode_each_weight_once(arch, code):
    for m in (1024, 4096):
        assert "panel_n" in wf.plan("gemm4", (m, 28672, 4096), code=code, arch=arch).parameters
        found = bounds_of(arch, "gemm4", (m, 28672, 4096), code=code)
        assert found["loop"]["vector"] <= found["loop"]["matrix"]
    assert found["loop_share"] >= 0.99
    assert found["launch_share"] >= {"gfx942": 0.9, "gfx950": 0.85}[arch]


@pytest.mark.parametrize("arch", CDNA)
def test_no_loop_that_decodes_waits_for_all_of_its_loads(arch):
    for name, listing in kernels(NATIVE / f"hip/gemm_portable_4bit.{arch}.hsaco").items():
        assert not any("vmcnt(0)" in each.operands for each in steady_loop(listing)), name


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("scaling", ["row", "block"])
def test_fp8_with_few_tokens_fills_half_the_card_in_one_launch(arch, scaling):
    sizes = [1, 17, 48, 64], [4096, 5120, 7168, 18432, 57344], [512, 4096, 28672]
    for shape in itertools.product(*sizes):
        plan = wf.plan("scaled", shape, "fp8", arch=arch, scaling=scaling)
        assert plan.parameters["splits"] == 1, shape
        assert 2 * plan.workgroups >= CARDS[arch].units, shape


@pytest.mark.parametrize("arch", CDNA)
def test_narrow_and_large_fp8_tiles_are_allowed_their_limits(arch):
    narrow = bounds_of(arch, "scaled", (32, 8192, 8192), dtype="fp8")
    assert narrow["limit"] == "the memory rate"
    assert narrow["launch_share"] >= 0.9
    assert narrow["loop"]["barriers"] == narrow["loop"]["drains"] == 0
    shape = 8192, 8192 if arch == "gfx950" else 9728, 8192
    assert wf.plan("scaled", shape, "fp8", arch=arch).parameters["tile_m"] == 256
    assert bounds_of(arch, "scaled", shape, dtype="fp8")["launch_share"] == 1


@pytest.mark.parametrize("arch", CDNA)
def test_the_large_tile_staggers_its_waves(arch):
    found = bounds_of(arch, "gemm", (8192, 8192 if arch == "gfx950" else 9728, 8192))
    loop = found["loop"]
    assert loop["matrix"] == (64 if arch == "gfx950" else 128)  # a K block of 64
    assert loop["lds_reads"] <= 0.375 * 64
    assert loop["loads"] <= 0.125 * 64
    assert found["launch_share"] == 1
    for listing in kernels(NATIVE / f"hip/gemm_portable_large.{arch}.hsaco").values():
        assert sorted(map(multiplies_first, step_loops(listing))) == [False, True]


def multiplies_first(loop):
    """Whether it multiplies before it reads, after the barrier that hands a stage over."""
    last = max(i for i, each in enumerate(loop) if each.mnemonic == "s_barrier")
    turn = loop[last:] + loop[:last]
    return is_matrix(next(i for i in turn if is_matrix(i) or "ds_read" in i.mnemonic))


@pytest.mark.parametrize("arch", CDNA[:1])
@pytest.mark.parametrize("size", ["large", "wide", "square"])
def test_no_dense_loop_waits_for_a_load_that_it_has_just_sent(arch, size):
    for name, listing in kernels(NATIVE / f"hip/gemm_portable_{size}.{arch}.hsaco").items():
        loop = steady_loop(listing)
        for start in (i for i, each in enumerate(loop) if each.mnemonic.startswith("global_load")):
            later, between = 0, 0
            for each in (loop[start + 1 :] + loop * 2)[: 2 * len(loop)]:
                left = re.search(r"vmcnt\((\d+)\)", each.operands)
                if left and int(left[1]) <= later:
                    break
                later += each.mnemonic.startswith("global_load")
                between += is_matrix(each)
            assert between >= 0.75 * sum(map(is_matrix, loop)), name
