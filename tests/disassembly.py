"""Compares AMD's compiled code with the simulator's counts."""

import functools
import re

from wavefit import _disassembly

kernels = functools.cache(_disassembly.kernels)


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
