"""Reads AMD code objects."""

import functools
import re
import shutil
from typing import NamedTuple

from support import run


class Instruction(NamedTuple):
    address: int
    mnemonic: str
    operands: str
    target: int | None


def _tool(name):
    return shutil.which(f"{name}-22") or name


@functools.cache
def kernels(path):
    """Each kernel's instructions."""
    found = {}
    for line in run(_tool("llvm-objdump"), "-d", path).stdout.splitlines():
        if label := re.fullmatch(r"([0-9a-f]+) <(\w+)>:", line):
            start, listing = int(label[1], 16), found.setdefault(label[2], [])
        elif parts := re.match(r"\t(\w+)(.*?)\s*// ([0-9A-F]+):.*?(?:<\w+\+0x(\w+)>)?$", line):
            target = parts[4] and start + int(parts[4], 16)
            listing.append(Instruction(int(parts[3], 16), parts[1], parts[2].strip(), target))
    return found


def resources(path):
    """Each kernel's numeric metadata."""
    notes = run(_tool("llvm-readelf"), "--notes", path).stdout
    return {
        re.search(r"\.symbol: +(\w+)", entry)[1]: {
            k: int(v) for k, v in re.findall(r"\.(\w+): +(\d+)\b", entry)
        }
        for entry in re.split(r"\n  - ", notes)
        if ".symbol:" in entry
    }


def weigh(mnemonic):
    """What an instruction adds to the counts that are compared. Merging reads changes none."""
    lds = re.match(r"ds_(?:read|load)(2|_2addr)?\w*?_[bui](\d+)", mnemonic)
    return {
        "wide loads": bool(re.fullmatch(r"global_load_(dwordx4|b128)", mnemonic)),
        "wide stores": bool(re.fullmatch(r"global_store_(dwordx4|b128)", mnemonic)),
        "LDS bytes read": int(lds[2]) // 8 * (2 if lds[1] else 1) if lds else 0,
        "dot2": mnemonic.count("dot2"),
        "barriers": mnemonic in ("s_barrier", "s_barrier_wait"),
    }


def has_run(listing, counts):
    """Whether some way from the entry to an end executes exactly these counts from weigh()."""
    places = {instruction.address: i for i, instruction in enumerate(listing)}
    goal = tuple(counts.values())

    @functools.cache
    def block(i):
        """Its counts, and where it may go on."""
        total = [0] * len(goal)
        while True:
            _, mnemonic, operands, target = listing[i]
            weights = weigh(mnemonic) | ({"dot2": (mnemonic + operands).count("dot2")})
            total = [a + weights[name] for a, name in zip(total, counts, strict=True)]
            i += 1
            if mnemonic == "s_endpgm":
                return total, [None]
            if "branch" in mnemonic:
                return total, [places[target]] + [i] * (mnemonic != "s_branch")

    seen, todo = set(), [(0, (0,) * len(goal))]
    while todo:
        i, before = todo.pop()
        added, following = block(i)
        after = tuple(a + b for a, b in zip(before, added, strict=True))
        if None in following and after == goal:
            return True
        if all(a <= b for a, b in zip(after, goal, strict=True)):
            fresh = {(j, after) for j in following if j is not None} - seen
            seen |= fresh
            todo += fresh
    return False


def step_loops(listing):
    """A GEMM's loops that load, multiply and have no other branch."""
    found, block = [], []
    for instruction in listing:
        block.append(instruction)
        if "branch" in instruction.mnemonic:
            if block[0].address <= instruction.target <= instruction.address:
                loop = [i for i in block if i.address >= instruction.target]
                text = " ".join(i.mnemonic for i in loop)
                found += [loop] * bool("global_load" in text and re.search("mfma|wmma", text))
            block = []
    return found


def steady_loop(listing):
    """That of whole tiles: it does all the arithmetic, and has no checks."""

    def rank(loop):
        return -sum(bool(re.search("mfma|wmma", i.mnemonic)) for i in loop), len(loop)

    return min(step_loops(listing), key=rank)
