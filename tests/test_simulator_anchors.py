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

# The output of AMD's Matrix Instruction Calculator, which is not part of this repository.
TABLES = sorted((ROOT.parent / "shared/layouts").glob("*.csv"))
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


@pytest.mark.parametrize(
    "table",
    TABLES or [pytest.param(None, marks=pytest.mark.skip("AMD's tables are absent"))],
    ids=str,
)
def test_matrix_layouts_equal_amds_tables(table):
    family, mnemonic = table.stem.split(".")
    unit, targets = FAMILIES[family]
    with table.open() as file:
        cells = [(row.pop("matrix"), *map(int, row.values())) for row in csv.DictReader(file)]
    lanes = max(cell[3] for cell in cells) + 1
    m, k = map(int, mnemonic.split("_")[3].split("x")[1:])
    random = np.random.default_rng(0)
    values = {"A": random.integers(-8, 9, (m, k)), "B": random.integers(-8, 9, (k, m))}
    for target in targets:
        dtype = operand_type(mnemonic, target)
        registers = np.zeros((lanes, 2, 32 // dtype.itemsize), dtype)
        for matrix, row, column, lane, register, bit in cells:
            if matrix != "D":
                registers[
                    lane, "AB".index(matrix), (32 * register + bit) // 8 // dtype.itemsize
                ] = values[matrix][row, column]
        out, totals = simulate_probe(target, f"{unit}_{mnemonic}", registers, 64 * lanes, lanes)
        sums = out.view(np.int32 if dtype == np.int8 else np.float32).reshape(lanes, 16)
        found = np.full((m, m), np.nan)
        for matrix, row, column, lane, register, _ in cells:
            if matrix == "D":
                found[row, column] = sums[lane, register]
        assert np.array_equal(found, values["A"] @ values["B"])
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
