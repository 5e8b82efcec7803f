"""Reads AMD code objects, with LLVM's tools."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from wavefit._library import c_text, check, lib


class Instruction(NamedTuple):
    address: int
    mnemonic: str
    operands: str
    target: int | None
    """Of a branch."""


Listing = list[Instruction]


def code_object(kernel: str, arch: str) -> bytes:
    """The library's own, which has that kernel."""
    image, size = ctypes.c_void_p(), ctypes.c_size_t()
    check(lib.wavefit_code_object(c_text(kernel, "kernel"), c_text(arch, "arch"), image, size))
    return ctypes.string_at(image, size.value)


def kernels(path: Path, only: str | None = None) -> dict[str, Listing]:
    found: dict[str, Listing] = {}
    options = ["-d"] if only is None else [f"--disassemble-symbols={only}"]
    for line in _run("llvm-objdump", *options, path).splitlines():
        if label := re.fullmatch(r"([0-9a-f]+) <(\w+)>:", line):
            start, listing = int(label[1], 16), found.setdefault(label[2], [])
        elif parts := re.match(r"\t(\w+)(.*?)\s*// ([0-9A-F]+):.*?(?:<\w+\+0x(\w+)>)?$", line):
            target = start + int(parts[4], 16) if parts[4] else None
            listing.append(Instruction(int(parts[3], 16), parts[1], parts[2].strip(), target))
    return found


def resources(path: Path) -> dict[str, dict[str, int]]:
    """Each kernel's numeric metadata."""
    return {
        name[1]: {key: int(value) for key, value in re.findall(r"\.(\w+): +(\d+)\b", entry)}
        for entry in re.split(r"\n  - ", _run("llvm-readelf", "--notes", path))
        if (name := re.search(r"\.symbol: +(\w+)", entry))
    }


def is_matrix(instruction: Instruction) -> bool:
    return instruction.mnemonic.startswith(("v_mfma", "v_wmma"))


def step_loops(listing: Listing) -> list[Listing]:
    """A GEMM's loops that load, multiply and have no other branch."""
    found, block = [], []
    for instruction in listing:
        block.append(instruction)
        if (target := instruction.target) is not None:
            loop = [i for i in block if i.address >= target]
            loads = any(i.mnemonic.startswith("global_load") for i in loop)
            if target >= block[0].address and loads and any(map(is_matrix, loop)):
                found.append(loop)
            block = []
    return found


def steady_loop(listing: Listing) -> Listing:
    """That of whole tiles: it does all the arithmetic, and has no checks."""
    return min(step_loops(listing), key=lambda loop: (-sum(map(is_matrix, loop)), len(loop)))


def _run(tool: str, *arguments: str | Path) -> str:
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm", "bin")
    found = shutil.which(f"{tool}-22") or shutil.which(tool, path=rocm) or shutil.which(tool)
    if found is None:
        raise RuntimeError(f"reading machine code needs {tool}, of LLVM 22 or ROCm 7")
    done = subprocess.run([found, *arguments], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{tool} cannot read the kernel: {done.stderr.strip()}")
    return done.stdout
