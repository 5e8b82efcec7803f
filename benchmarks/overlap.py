"""Times large GEMMs beside cuBLAS while another stream holds some SMs, as NCCL does, to a CSV."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl
from gemm import operand_pairs

import wavefit as wf
from recording import Row, write_results

SHAPES = (4096, 4096, 4096), (8192, 6144, 4096), (2048, 4096, 14336)
HELD = 0, 8, 16, 32
CALLS, TURNS = 8, 5
HOLD_NANOSECONDS = 15_000_000


@triton.jit  # type: ignore[untyped-decorator]
def hold(nanoseconds: tl.constexpr) -> None:
    end = tl.extra.cuda.globaltimer() + nanoseconds
    while tl.extra.cuda.globaltimer() < end:
        pass


def beside_holder(call: Callable[[], torch.Tensor], held: int) -> tuple[float, torch.Tensor]:
    """The microseconds of one call, and its result."""
    start, end, released = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    with torch.cuda.stream(torch.cuda.Stream()):
        if held:
            hold[(held,)](HOLD_NANOSECONDS, num_warps=32)  # leaves too few registers for a GEMM
        released.record()
    time.sleep(0.002)
    call()
    start.record()
    for _ in range(CALLS):
        result = call()
    end.record()
    torch.cuda.synchronize()
    if held and end.elapsed_time(released) < 0:
        raise RuntimeError("the GEMMs outlasted the kernel that holds the SMs")
    return start.elapsed_time(end) * 1e3 / CALLS, result


def rows() -> Iterator[Row]:
    for shape in SHAPES:
        a, b = operand_pairs(shape, "nt")[0]
        calls = {"wavefit": partial(wf.gemm, a, b), "cublas": partial(torch.mm, a, b)}
        alone = {name: call() for name, call in calls.items()}
        for held in HELD:
            times: dict[str, list[float]] = {name: [] for name in calls}
            for name in [*calls] * TURNS:
                microseconds, result = beside_holder(calls[name], held)
                if not torch.equal(result, alone[name]):
                    raise RuntimeError(f"{name} gives other bits with {held} SMs held")
                times[name].append(microseconds)
            yield f"{held} held", shape, {name: statistics.median(t) for name, t in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    write_results(parser.parse_args().output, rows())
