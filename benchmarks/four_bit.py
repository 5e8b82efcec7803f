"""Times the 4-bit operations on a GPU beside the installed peers, and writes a CSV."""

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import wavefit as wf
from recording import Row, Times, checked_times, write_results
from wavefit._timing import Calls, cold_copies, median_microseconds, read_memory
from wavefit.cli.arguments import Problem
from wavefit.cli.workloads import Workload

SWEPT_WEIGHTS = [(28672, 4096), (4096, 14336), (4096, 4096)]
SWEPT_TOKENS = [1, 2, 4, 8, 16, 32, 64]
OTHER_GEMMS = [
    (1, 8192, 28672),
    (1, 128256, 4096),
    (1, 18944, 3584),
    (1, 4096, 11008),
    (1, 14336, 4128),
    (1, 14335, 4097),
    (16, 14335, 4097),
    (64, 14335, 4097),
    (256, 28672, 4096),
    (4096, 28672, 4096),
]


def bitsandbytes() -> Any:
    return (
        importlib.import_module("bitsandbytes")
        if importlib.util.find_spec("bitsandbytes")
        else None
    )


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def their_weight(w: torch.Tensor) -> Any:
    return bitsandbytes().functional.quantize_4bit(w, quant_type="nf4", compress_statistics=True)


def time_gemm(m: int, n: int, k: int) -> Times:
    a, w = random(m, k), random(n, k)
    q = wf.quantize_4bit(w)
    expected = a.float() @ wf.dequantize_4bit(q, dtype=torch.float32).t()
    error = (wf.gemm_4bit(a, q) - expected).norm() / expected.norm()
    if not error <= 3.5e-3:
        raise RuntimeError(f"{m}x{n}x{k} is wrong, with an error of {error:.1e}")
    copies = cold_copies(q.nbytes, on_gpu=True)
    contenders: dict[str, Calls] = {
        "wavefit": [partial(wf.gemm_4bit, a, q.to("cuda", copy=True)) for _ in copies],
        "floor": [partial(read_memory, random(q.nbytes // 2)) for _ in copies],
        "cublas": [partial(torch.mm, a, w.clone().t()) for _ in cold_copies(w.nbytes, on_gpu=True)],
    }
    if bnb := bitsandbytes():
        contenders["bitsandbytes"] = [partial(bnb.matmul_4bit, a, *their_weight(w)) for _ in copies]
    return median_microseconds(contenders, on_gpu=True)


def time_codec(op: str, n: int, k: int) -> Times:
    times = checked_times(Workload(Problem(op, (n, k)), "cuda"))
    # Their quantise copies from the host, so a graph cannot hold it.
    if op == "dequantize4" and (bnb := bitsandbytes()):
        weights = [their_weight(random(n, k)) for _ in cold_copies(2.5 * n * k, on_gpu=True)]
        calls = [partial(bnb.functional.dequantize_4bit, *weight) for weight in weights]
        times |= median_microseconds({"bitsandbytes": calls}, on_gpu=True)
    return times


def time_host(m: int, n: int, k: int) -> Times:
    """The time that an eager call keeps the host, in runs too short to fill the launch queue."""
    x, dense = random(m, k), torch.nn.Linear(k, n, device="cuda", dtype=torch.bfloat16)
    layers: dict[str, Callable[[torch.Tensor], object]] = {
        "wavefit": wf.torch.Linear4bit(k, n, True, torch.bfloat16, True, "nf4").bfloat16().cuda(),
        "cublas": dense,
    }
    if bnb := bitsandbytes():
        layers["bitsandbytes"] = (
            bnb.nn.Linear4bit(k, n, True, torch.bfloat16, True, "nf4").bfloat16().cuda()
        )
    samples: dict[str, list[float]] = {name: [] for name in layers}
    with torch.no_grad():
        for _ in range(15):
            for name, layer in layers.items():
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(100):
                    layer(x)
                samples[name].append((time.perf_counter() - start) * 1e4)
    return {name: statistics.median(times) for name, times in samples.items()}


def rows(parts: list[str]) -> Iterator[Row]:
    if "gemm4" in parts:
        for shape in [(m, *weight) for weight in SWEPT_WEIGHTS for m in SWEPT_TOKENS] + OTHER_GEMMS:
            yield "gemm4", shape, time_gemm(*shape)
    for op in ("quantize4", "dequantize4"):
        for weight in SWEPT_WEIGHTS if op in parts else []:
            yield op, weight, time_codec(op, *weight)
    for shape in [(1, 4096, 4096), (16, 4096, 14336)] if "host" in parts else []:
        yield "host", shape, time_host(*shape)


def main() -> None:
    parts = ["gemm4", "quantize4", "dequantize4", "host"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    write_results(args.output, rows(args.only))


if __name__ == "__main__":
    main()
