"""Times the transposes and 8-bit casts on a GPU beside a copy and PyTorch, and writes a CSV."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from recording import Row, checked_times, write_results
from wavefit._timing import cold_copies, median_microseconds
from wavefit._transpose import checked_perm
from wavefit.cli.arguments import Problem
from wavefit.cli.workloads import Workload

TRANSPOSES = [
    ("int8", (4096, 4096), None),
    ("int8", (8192, 14336), None),
    ("int8", (8191, 14335), None),
    ("int8", (512, 384, 1024), (2, 1, 0)),
    ("int8", (64, 3, 512, 512), (0, 2, 3, 1)),
    ("bf16", (8192, 14336), None),
    ("bf16", (50257, 1600), None),
    ("bf16", (8388608, 8), None),
    ("bf16", (4, 8192, 32, 128), (0, 2, 1, 3)),
    ("bf16", (64, 256, 56, 56), (0, 2, 3, 1)),
    ("fp32", (8192, 8192), None),
]
PROBLEMS = [
    *(Problem("transpose", shape, dtype, perm=perm) for dtype, shape, perm in TRANSPOSES),
    *(Problem("cast_transpose", shape) for shape in [(4096, 4096), (8192, 14336), (8191, 14335)]),
    Problem("cast_transpose", (8192, 14336), "fp32"),
    *(Problem("quantize8", (4096, 7168), scaling=scaling) for scaling in ("row", "1x128")),
]


def time_torch(problem: Problem, workload: Workload) -> float:
    perm = checked_perm(problem.perm, problem.shape)
    x = torch.ones(problem.shape, dtype=getattr(torch, workload.dtype), device="cuda")
    views = [x.clone().permute(perm) for _ in cold_copies(2 * x.nbytes, on_gpu=True)]
    calls = [partial(view.contiguous().copy_, view) for view in views]
    return median_microseconds({"torch": calls}, on_gpu=True)["torch"]


def rows() -> Iterator[Row]:
    for problem in PROBLEMS:
        workload = Workload(problem, "cuda")
        times = checked_times(workload)
        if problem.op == "transpose":
            times["torch"] = time_torch(problem, workload)
        detail = (
            problem.scaling if problem.op == "quantize8" else ".".join(map(str, problem.perm or ""))
        )
        yield f"{problem.op} {problem.dtype} {detail}".strip(), problem.shape, times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    write_results(parser.parse_args().output, rows())


if __name__ == "__main__":
    main()
