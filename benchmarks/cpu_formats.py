"""Times every quantised format on the CPU beside PyTorch's int4, and prints a Markdown table."""

import argparse
import platform
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import wavefit as wf


def random_bytes(low: int, high: int, *shape: int) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8)


@cache
def dense_weight(n: int, k: int) -> torch.Tensor:
    return torch.randn(n * k // 64 + 1).bfloat16().repeat(64)[: n * k].view(n, k)


@cache
def random_codes(n: int, k: int) -> torch.Tensor:
    return random_bytes(0, 256, n, k)


def bitsandbytes(n: int, k: int, group: int, **options: Any) -> Any:
    return wf.quantize_4bit(dense_weight(n, k), block_size=group, **options)


def integers(
    n: int, k: int, group: int, *, bits: int = 4, zeros: bool = False, ordered: bool = False
) -> Any:
    groups = -(-k // group)
    pack: Callable[..., Any] = wf.pack_8bit if bits == 8 else partial(wf.pack_4bit, code="int4")
    return pack(
        random_codes(n, k),
        (torch.rand(n, groups) + 0.5).half(),
        zeros=random_bytes(0, 2**bits, n, groups) if zeros else None,
        group_size=group,
        order=torch.randperm(k).int() if ordered else None,
    )


def e2m1(n: int, k: int, group: int) -> Any:
    codes, groups = random_codes(n, k), -(-k // group)
    if group == 32:
        return wf.pack_4bit(codes, random_bytes(120, 128, n, groups), code="mxfp4")
    scales = random_bytes(1, 127, n, groups).view(torch.float8_e4m3fn)
    return wf.pack_4bit(codes, scales, code="nvfp4", global_scale=torch.rand(n))


# Each format's group size, and what makes a weight of it.
FORMATS: dict[str, tuple[int, Callable[[int, int, int], Any]]] = {
    "NF4, nested": (64, partial(bitsandbytes, code="nf4", nested=True)),
    "NF4": (64, partial(bitsandbytes, code="nf4", nested=False)),
    "FP4, nested": (64, partial(bitsandbytes, code="fp4", nested=True)),
    "FP4": (64, partial(bitsandbytes, code="fp4", nested=False)),
    "int4": (128, integers),
    "int4, zero points": (128, partial(integers, zeros=True)),
    "int4, act-order": (128, partial(integers, zeros=True, ordered=True)),
    "int4 g32": (32, integers),
    "int4 g32, zero points": (32, partial(integers, zeros=True)),
    "MXFP4": (32, e2m1),
    "NVFP4": (16, e2m1),
    "int8": (128, partial(integers, bits=8)),
}


@cache
def pytorch_codes(n: int, k: int) -> torch.Tensor:
    codes = random_codes(n, k).int() & 15
    return torch.as_tensor(torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1))


def pytorch_int4(n: int, k: int, group: int) -> Callable[[torch.Tensor], object]:
    """Its groups are at least 32, and it needs whole groups and a multiple of 16 rows."""
    group = max(group, 32)
    n, k = -(-n // 16) * 16, -(-k // group) * group
    codes, scales = pytorch_codes(n, k), torch.rand(k // group, n, 2).bfloat16()
    inputs = cache(lambda m: torch.randn(m, k).bfloat16())
    return lambda a: torch._weight_int4pack_mm_for_cpu(inputs(len(a)), codes, group, scales)


def least_milliseconds(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    """The calls take turns, so that they meet the same noise and evict each other's weights."""
    least, end, rounds = [float("inf")] * len(calls), time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < end:
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            least[index] = min(least[index], 1e3 * (time.perf_counter() - start))
        rounds += 1
    return least


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=2, type=int, default=[28672, 4096], metavar=("N", "K"))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.5, help="to spend on each cell")
    parser.add_argument("--untransposed", action="store_true", help="time wavefit's a @ w")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    n, k = args.shape
    print(f"{processor()}, {args.threads} threads, PyTorch {torch.__version__}, {n} x {k}, bf16.")
    print("Each cell has the least milliseconds of wavefit / of PyTorch's int4.\n")
    print("| format | group |", " | ".join(f"M = {m}" for m in args.tokens), "|")
    print("|---|---|" + "---|" * len(args.tokens))
    for name in args.formats:
        group, make = FORMATS[name]
        ours = make(n, k, group)
        theirs, cells = pytorch_int4(n, k, group), []
        for m in args.tokens:
            a = torch.randn(m, n if args.untransposed else k).bfloat16()
            calls = [
                partial(wf.gemm_4bit, a, ours, transpose=not args.untransposed),
                partial(theirs, a),
            ]
            cells.append("{:.3g} / {:.3g}".format(*least_milliseconds([*calls], args.seconds)))
        print(f"| {name} | {group} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
