"""Holds the simulator to facts from outside this project."""

import csv
import json
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest

from bank_patterns import LOAD, PATTERNS
from probes import simulate_probe
from support import NATIVE, ROOT, run

# From AMD's Matrix Instruction Calculator. A and D each have the bits of a lane's number and then
# of an element's, lowest first. "k2" is bit 2 of K, and "-" repeats. B is as A, with N for M.
MFMA_16, MFMA_32 = "n0 n1 n2 n3 m2 m3 m0 m1", "n0 n1 n2 n3 n4 m2 m0 m1 m3 m4"
RDNA3, RDNA4 = "n0 n1 n2 n3 m0 m1 m2 m3", "n0 n1 n2 n3 m3 m0 m1 m2"
LAYOUTS = [
    ("cdna3", "f32_16x16x16_bf16 f32_16x16x16_f16", "m0 m1 m2 m3 k2 k3 k0 k1", MFMA_16),
    ("cdna3", "f32_16x16x32_fp8_fp8 i32_16x16x32_i8", "m0 m1 m2 m3 k3 k4 k0 k1 k2", MFMA_16),
    ("cdna3", "f32_16x16x4_f32", "m0 m1 m2 m3 k0 k1", MFMA_16),
    ("cdna3", "f32_32x32x16_fp8_fp8 i32_32x32x16_i8", "m0 m1 m2 m3 m4 k3 k0 k1 k2", MFMA_32),
    ("cdna3", "f32_32x32x2_f32", "m0 m1 m2 m3 m4 k0", MFMA_32),
    ("cdna3", "f32_32x32x8_bf16 f32_32x32x8_f16", "m0 m1 m2 m3 m4 k2 k0 k1", MFMA_32),
    ("rdna3", "f32_16x16x16_bf16 f32_16x16x16_f16", "m0 m1 m2 m3 - k0 k1 k2 k3", RDNA3),
    ("rdna3", "i32_16x16x16_iu8", "m0 m1 m2 m3 - k0 k1 k2 k3", RDNA3),
    ("rdna4", "f32_16x16x16_bf16 f32_16x16x16_f16", "m0 m1 m2 m3 k2 k0 k1 k3", RDNA4),
    ("rdna4", "f32_16x16x16_fp8_fp8 i32_16x16x16_iu8", "m0 m1 m2 m3 k3 k0 k1 k2", RDNA4),
]
FAMILIES = {
    "cdna3": ("kMfma", ["gfx942", "gfx950"]),
    "rdna3": ("kRdna3Wmma", ["gfx1100"]),
    "rdna4": ("kRdna4Wmma", ["gfx1201"]),
}


def operand_type(mnemonic, target):
    fp8 = ml_dtypes.float8_e4m3fnuz if target == "gfx942" else ml_dtypes.float8_e4m3fn
    types = {
        "bf16": ml_dtypes.bfloat16,
        "f16": np.float16,
        "f32": np.float32,
        "fp8": fp8,
        "i8": np.int8,
        "iu8": np.int8,
    }
    return np.dtype(types[mnemonic.rpartition("_")[2]])


def places(bits, axis, lanes):
    """Where each element of each lane lies along an axis."""
    index = np.arange(2 ** len(bits.split())).reshape(-1, lanes).T
    own = [(i, int(bit[1])) for i, bit in enumerate(bits.split()) if bit[0] == axis]
    return sum((index >> i & 1) << place for i, place in own)


@pytest.mark.parametrize(
    ("family", "name", "a_bits", "d_bits"),
    [(family, name, *bits) for family, names, *bits in LAYOUTS for name in names.split()],
)
def test_matrix_layouts_equal_amds_tables(family, name, a_bits, d_bits):
    unit, targets = FAMILIES[family]
    lanes, mnemonic = (64, f"v_mfma_{name}") if unit == "kMfma" else (32, f"v_wmma_{name}")
    m, k = map(int, name.split("_")[1].split("x")[1:])
    a, b = np.random.default_rng(0).integers(-8, 9, (2, m, k))
    held = [x[places(a_bits, "m", lanes), places(a_bits, "k", lanes)] for x in (a, b)]
    expected = (a @ b.T)[places(d_bits, "m", lanes), places(d_bits, "n", lanes)]
    for target in targets:
        dtype = operand_type(mnemonic, target)
        registers = np.zeros((lanes, 2, 32 // dtype.itemsize), dtype)
        registers[..., : held[0].shape[1]] = np.stack(held, 1)
        out, totals = simulate_probe(target, f"{unit}_{mnemonic}", registers, 64 * lanes, lanes)
        sums = out.view(np.int32 if dtype == np.int8 else np.float32).reshape(lanes, 16)
        assert np.array_equal(sums[:, : expected.shape[1]], expected)
        assert totals[mnemonic] == 1


def test_rdna3_refuses_halves_that_differ():
    registers = np.zeros((32, 64), np.uint8)
    registers[20, 0] = 1
    with pytest.raises(RuntimeError, match="two halves of the wave"):
        simulate_probe("gfx1100", "kRdna3Wmma_v_wmma_f32_16x16x16_f16", registers, 2048, 32)


def simulated_conflicts(target, argument, address):
    lanes = 64 if target.startswith("gfx9") else 32
    addresses = np.array([address(lane) for lane in range(lanes)], np.int32)
    return simulate_probe(
        target, "bank_probe", addresses, 1024, lanes, shared=8192, argument=argument
    )[1]["bank_conflicts"]


def test_sm_80_conflicts_equal_those_that_ncu_counted_on_an_h100():
    recorded = json.loads((ROOT / "tests/data/bank_conflicts_h100.json").read_text())
    assert {
        name: simulated_conflicts("sm_80", *pattern) for name, pattern in PATTERNS.items()
    } == recorded


@pytest.mark.gpu
@pytest.mark.subprocess
@pytest.mark.skipif(shutil.which("ncu") is None, reason="ncu is not installed")
def test_sm_80_conflicts_equal_ncus_on_this_gpu():
    metric = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
    launch = sys.executable, ROOT / "tests/bank_patterns.py", NATIVE / "tests/native/banks.fatbin"
    output = run("ncu", "--csv", "--clock-control", "none", "--metrics", metric, *launch).stdout
    counted = [int(row[-1]) for row in csv.reader(output.splitlines()) if metric in row]
    print(json.dumps(dict(zip(PATTERNS, counted, strict=True)), indent=2))
    assert counted == [simulated_conflicts("sm_80", *pattern) for pattern in PATTERNS.values()]


# Worked out from the published phases: the cycles of a 16-byte read of row l % 16, chunk l / 16.
@pytest.mark.parametrize(
    ("address", "cycles"),
    [
        (lambda r, c: 128 * r + 16 * c, [32, 16, 32, 32]),
        (lambda r, c: 144 * r + 16 * c, [16, 8, 4, 4]),
        (lambda r, c: 160 * r + 16 * c, [8, 4, 8, 8]),
        (lambda r, c: 128 * r + 16 * (c ^ r % 8), [8, 4, 4, 4]),
    ],
)
def test_each_amd_target_has_its_own_lane_groups(address, cycles):
    least = {"gfx942": 8, "gfx950": 4, "gfx1100": 4, "gfx1201": 4}
    for (target, best), expected in zip(least.items(), cycles, strict=True):
        chunks = target != "gfx1100"  # whose two halves read the same
        found = simulated_conflicts(
            target, LOAD + 16, lambda i, chunks=chunks: address(i % 16, i // 16 * chunks)
        )
        assert best + found == expected
