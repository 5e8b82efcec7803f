"""The compiled main loops of tests/native/lds_layouts.cu. Run, it prints the manual's table."""

import itertools
import re
from collections import Counter

import torch

from disassembly import kernels
from probes import simulate_probe
from support import NATIVE
from wavefit._disassembly import resources, steady_loop

IMAGE = NATIVE / "tests/native/lds_layouts.gfx950.hsaco"
VARIANTS = [
    f"{mfma}_{k_width}_{layout}"
    for layout, mfma, k_width in itertools.product(["k_contiguous", "transposed"], [16, 32], [8, 4])
]
ROWS, COLUMNS, STEP = 128, 256, 64


def simulate(kernel, steps):
    """Checks one tile's result. Gives the totals."""
    a, b = (torch.randint(-4, 5, (lines, steps * STEP)).bfloat16() for lines in (ROWS, COLUMNS))
    stored = torch.cat([(x.t() if "transposed" in kernel else x).reshape(-1) for x in (a, b)])
    data = stored.view(torch.uint8).numpy()
    out, totals = simulate_probe(
        "gfx950", kernel, data, 4 * ROWS * COLUMNS, 512, shared=160 * 1024, argument=steps * STEP
    )
    assert torch.equal(
        torch.from_numpy(out).view(torch.float32).view(ROWS, -1), a.float() @ b.float().t()
    )
    return Counter(totals)


def one_step(kernel):
    """What the simulator counts for each of the eight waves in a steady step."""
    added = simulate(kernel, 4) - simulate(kernel, 3)
    return Counter({name: count // 8 for name, count in added.items()})


def shared_bytes(kernel):
    """What a launch has to ask for."""
    reply, _ = simulate_probe("gfx950", kernel, [0], 4, 1)
    return int.from_bytes(reply.tobytes(), "little")


def vector_registers(loop):
    named = re.findall(r"\b([va])\[?(\d+)(?::(\d+))?", " ".join(i.operands for i in loop))
    return {
        (bank, n) for bank, first, last in named for n in range(int(first), int(last or first) + 1)
    }


def figures(kernel):
    loop = steady_loop(kernels(IMAGE)[kernel])
    arithmetic = sum(i.mnemonic.startswith("v_") and "mfma" not in i.mnemonic for i in loop)
    registers = len(vector_registers(loop)), resources(IMAGE)[kernel]["vgpr_count"]
    return (
        *registers,
        len(loop),
        arithmetic,
        shared_bytes(kernel),
        one_step(kernel)["bank_conflicts"],
    )


if __name__ == "__main__":
    print("| operands | MFMA | kWidth | loop VGPRs | kernel VGPRs |", end=" ")
    print("loop instructions | of them VALU | LDS bytes | conflicts a step |")
    print("|---" * 9 + "|")
    for variant in VARIANTS:
        mfma, k_width, layout = variant.split("_", 2)
        pairs = zip(figures(f"padded_{variant}"), figures(f"swizzled_{variant}"), strict=True)
        cells = [layout.replace("k_c", "K-c"), mfma, k_width, *(f"{a} / {b}" for a, b in pairs)]
        print("|", " | ".join(cells), "|")
