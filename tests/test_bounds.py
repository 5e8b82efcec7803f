"""What AMD's compiled loops allow, so that no compiler or change loses it unseen."""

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
    [({}, 1.5), ({"nested": False}, 1.5), ({"code": "int4"}, 1.55), ({"code": "mxfp4"}, 1.7)],
)
def test_few_tokens_are_allowed_the_memory_rate(arch, m, options, vector):
    found = bounds_of(arch, "gemm4", (m, 28672, 4096), **options)
    weights, loop = 128, found["loop"]  # of a lane in a turn
    assert found["limit"] == "the memory rate"
    assert found["loop_share"] >= 0.9
    assert loop["vector"] <= vector * weights
    assert loop["lds_reads"] <= 0.75 * weights
    assert loop["lds_writes"] == loop["drains"] == found["spills"] == 0


@pytest.mark.parametrize("arch", CDNA)
@pytest.mark.parametrize("code", ["nf4", "int4"])
def test_many_tokens_decode_each_weight_once(arch, code):
    assert "panel_n" in wf.plan("gemm4", (2048, 28672, 4096), code=code, arch=arch).parameters
    found = bounds_of(arch, "gemm4", (4096, 28672, 4096), code=code)
    assert found["loop"]["vector"] <= found["loop"]["matrix"]
    assert found["loop_share"] >= 0.99
    assert found["launch_share"] >= {"gfx942": 0.9, "gfx950": 0.84}[arch]


@pytest.mark.parametrize("arch", CDNA)
def test_the_large_tile_staggers_its_waves(arch):
    found = bounds_of(arch, "gemm", (8192, 8192 if arch == "gfx950" else 9728, 8192))
    loop = found["loop"]
    assert loop["matrix"] == 64
    assert loop["lds_reads"] <= 0.375 * 64
    assert loop["loads"] <= 0.125 * 64
    assert found["launch_share"] == 1
    for listing in kernels(NATIVE / f"hip/gemm_portable_large.{arch}.hsaco").values():
        turns = [
            [i for i in loop if is_matrix(i) or "ds_read" in i.mnemonic]
            for loop in step_loops(listing)
        ]
        assert sorted(is_matrix(turn[0]) for turn in turns) == [False, True]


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
