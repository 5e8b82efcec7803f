"""`wavefit plan --bounds`: what an AMD kernel's machine code allows, at a card's peak clock."""

import math
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import wavefit
from wavefit._disassembly import (
    Instruction,
    Listing,
    code_object,
    is_matrix,
    kernels,
    resources,
    steady_loop,
    step_loops,
)
from wavefit.cli.arguments import GEMMS, Problem

NOTICE = "These are bounds from counting instructions, not timings. They ignore latency and power."

_SIMDS = 4  # of a compute unit or, on RDNA, of a pair
_SLICE_K = 256  # in one turn of a kernel whose waves are slices


@dataclass(frozen=True)
class Card:
    name: str
    units: int
    gigahertz: float
    gigabytes_per_second: int
    lanes: int
    flops: int
    """Of one SIMD in a cycle, on 16-bit types."""
    byte_speedup: int
    lds_read_bytes: int
    """Of a unit in a cycle, as are the next two."""
    lds_write_bytes: int
    l1_bytes: int
    lds_kib: int

    @property
    def is_cdna(self) -> bool:
        return self.lanes == 64

    @property
    def memory_bytes(self) -> float:
        """A unit's share in a cycle."""
        return self.gigabytes_per_second / self.gigahertz / self.units

    def waves_in_registers(self, registers: int) -> int:
        most, file, granule = (8, 512, 8) if self.is_cdna else (16, 1536, 24)
        return min(most, file // (math.ceil(registers / granule) * granule))


CARDS = {
    "gfx942": Card("MI300X", 304, 2.1, 5300, 64, 512, 2, 128, 128, 64, 64),
    "gfx950": Card("MI355X", 256, 2.4, 8000, 64, 1024, 2, 256, 128, 64, 160),
    "gfx1100": Card("RX 7900 XTX", 48, 2.5, 960, 32, 256, 1, 256, 256, 256, 128),
    "gfx1201": Card("RX 9070 XT", 32, 2.97, 640, 32, 512, 2, 256, 256, 256, 128),
}


def bounds(problem: Problem, plan: wavefit.Plan) -> dict[str, Any]:
    if plan.arch not in CARDS:
        raise ValueError(f"--bounds needs --arch {', '.join(CARDS)}, and not {plan.arch}")
    if plan.workgroups == 0:
        raise ValueError("--bounds needs a problem that runs a kernel")
    card = CARDS[plan.arch]
    listing, used = _read(plan)
    waves = plan.threads // card.lanes
    resident = card.waves_in_registers(used["vgpr_count"]) * _SIMDS // waves
    resident = min(resident, card.lds_kib * 1024 // max(plan.shared_bytes, 1))
    found: dict[str, Any] = {
        "bounds": NOTICE,
        "card": card.name,
        "registers": used["vgpr_count"],
        "spills": used["vgpr_spill_count"] + used["sgpr_spill_count"],
        "waves_per_simd": resident * waves / _SIMDS,
    }
    if problem.op not in GEMMS or not step_loops(listing):
        return found | {"loop": "this kernel has no loop of matrix instructions to count"}
    loop = _loop_of(problem, plan, listing)
    floors = _floors(problem, card)
    limit = max(floors, key=floors.__getitem__)
    busy, whole = _loop_cycles(problem, plan, loop, card)
    return found | {
        "loop": dict(_counts(loop)),
        "cycles": _cycles(loop, card),
        "limit": f"the {limit} rate",
        "loop_share": min(floors[limit] / busy, 1.0),
        "launch_share": min(floors[limit] / whole, 1.0),
    }


def _read(plan: wavefit.Plan) -> tuple[Listing, dict[str, int]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.hsaco")
        path.write_bytes(code_object(plan.kernel, plan.arch))
        return kernels(path, plan.kernel)[plan.kernel], resources(path)[plan.kernel]


def _loop_of(problem: Problem, plan: wavefit.Plan, listing: Listing) -> Listing:
    """The small-M kernel has a longer loop too, for nested scales or small groups."""
    has_more_scales = problem.weights_per_scale < 128 if problem.is_packed else problem.nested
    if "row_warps" in plan.parameters and has_more_scales:
        return max(step_loops(listing), key=len)
    return steady_loop(listing)


def _kind(instruction: Instruction) -> str:
    if is_matrix(instruction):
        return "matrix"
    kinds = {
        "lds_reads": r"ds_(read|load|bpermute)",
        "lds_writes": r"ds_",
        "loads": r"global_",
        "vector": r"v_",
        "barriers": r"s_barrier(_wait|$)",
        "drains": r"s_waitcnt .*vmcnt\(0\)|s_wait_loadcnt 0x0$",
    }
    line = f"{instruction.mnemonic} {instruction.operands}".strip()
    return next((kind for kind, pattern in kinds.items() if re.match(pattern, line)), "scalar")


def _counts(loop: Listing) -> Counter[str]:
    names = ("matrix", "vector", "lds_reads", "lds_writes", "loads", "drains", "barriers", "scalar")
    counts = Counter(dict.fromkeys(names, 0))
    counts.update(map(_kind, loop))
    return counts


def _lane_bytes(mnemonic: str) -> int:
    """A narrower access takes as long as one of 4 bytes."""
    words = re.search(r"dwordx(\d)|_b(\d+)", mnemonic)
    size = 4 if words is None else 4 * int(words[1]) if words[1] else int(words[2]) // 8
    return max(size, 4) * (2 if re.search(r"(read|write)2|2addr", mnemonic) else 1)


def _matrix_cycles(mnemonic: str, card: Card) -> int:
    volume = math.prod(map(int, re.findall(r"_(\d+)x(\d+)x(\d+)", mnemonic)[0]))
    return 2 * volume // card.flops // (1 if mnemonic.endswith("f16") else card.byte_speedup)


def _cycles(loop: Listing, card: Card) -> dict[str, int]:
    """What each part of a unit needs for one turn of one wave on each SIMD."""
    moved: Counter[str] = Counter()
    for each in loop:
        size = _SIMDS * card.lanes * _lane_bytes(each.mnemonic)
        moved["direct" if "_lds_" in each.mnemonic else _kind(each)] += size
    counts = _counts(loop)
    matrix = sum(_matrix_cycles(each.mnemonic, card) for each in loop if is_matrix(each))
    lds = (moved["lds_reads"] + moved["direct"]) // card.lds_read_bytes
    return {
        "matrix": matrix,
        # On RDNA a matrix instruction keeps the vector unit busy throughout.
        "vector": 4 * (counts["vector"] + counts["matrix"])
        if card.is_cdna
        else counts["vector"] + matrix,
        "lds": lds + moved["lds_writes"] // card.lds_write_bytes,
        "l1": (moved["loads"] + moved["direct"]) // card.l1_bytes,
    }


def _weight_bytes(problem: Problem) -> float:
    """Of one element of B, with its share of the scales."""
    if not problem.has_4bit_weight:
        return 1 if problem.has_8bit_operands else 2
    wide_scale = 1 if problem.nested else 4
    scale = {"int4": 2, "int8": 2, "mxfp4": 1, "nvfp4": 1}.get(problem.code, wide_scale)
    return (1 if problem.code == "int8" else 0.5) + scale / problem.weights_per_scale


def _sizes(problem: Problem) -> tuple[int, int, int, int]:
    """The count of matrices, then M, N and K. Groups count as even."""
    sizes, matrices = dict(zip("mnk", problem.shape, strict=True)), problem.batches
    if problem.op == "grouped":
        matrices = min(problem.groups, sizes.get(problem.ragged or "", problem.groups))
        if problem.ragged:
            sizes[problem.ragged] = math.ceil(sizes[problem.ragged] / matrices)
    return matrices, sizes["m"], sizes["n"], sizes["k"]


def _floors(problem: Problem, card: Card) -> dict[str, float]:
    """The least cycles that each rate allows, of all units together."""
    matrices, m, n, k = _sizes(problem)
    token_bytes, speedup = (1, card.byte_speedup) if problem.has_8bit_operands else (2, 1)
    return {
        "memory": matrices * k * (n * _weight_bytes(problem) + m * token_bytes) / card.memory_bytes,
        "matrix": 2 * matrices * m * n * k / (_SIMDS * card.flops * speedup),
    }


def _loop_cycles(
    problem: Problem, plan: wavefit.Plan, loop: Listing, card: Card
) -> tuple[float, float]:
    """Of all units together: those that the loop takes, and with them those that units idle."""
    (matrices, m, n, k), given = _sizes(problem), plan.parameters
    if "slices" in given:
        turns = given.get("row_warps", 1) * k / _SLICE_K
    else:
        turns = plan.threads / card.lanes * k / (given["tile_k"] * _counts(loop)["barriers"])
    tile = turns / _SIMDS * max(_cycles(loop, card).values())
    columns, splits = given.get("panel_n", n), given.get("splits", 1)
    tiles = matrices * math.ceil(m / given["tile_m"]) * math.ceil(columns / given["tile_n"])
    rounds = tiles // card.units + math.ceil(tiles % card.units * splits / card.units) / splits
    panels, last = divmod(n, columns)
    busy, whole = panels * tiles * tile, panels * rounds * card.units * tile
    if last:  # that panel has a plan of its own
        dense = Problem("gemm", (m, last, k), problem.dtype, batches=matrices)
        own = dense.plan(plan.arch)
        more = _loop_cycles(dense, own, steady_loop(_read(own)[0]), card)
        busy, whole = busy + more[0], whole + more[1]
    if "panel_n" in given:  # decoding reads the weight, and writes it in 16 bits
        whole += matrices * n * k * (_weight_bytes(problem) + 2) / card.memory_bytes
    return busy, whole
