"""Times the kernels of sm_80 beside peers that are held to the same instructions, to a CSV.

The peers are an autotuned Triton matmul without wgmma, and a loop of nothing but mma.sync.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

# Both libraries read these when they first meet the card.
os.environ |= {"WAVEFIT_ARCH": "sm_80", "DISABLE_MMA_V3": "1"}

import torch
import triton
import triton.language as tl
from gemm import GROUPED, Experts, Shape, checked_and_timed, operand_pairs, random, reads

import wavefit as wf
from recording import Row, write_results
from wavefit._timing import Calls, cold_copies

DENSE: list[Shape] = [(2048, 2048, 2048), (4096, 4096, 4096), (8192, 4096, 1024)]
FOUR_BIT_LAYER = 28672, 4096
FOUR_BIT_TOKENS = 1, 8, 16, 32, 64, 128, 512, 4096
CHECKS = {"wavefit": False, "wavefit always_check": True}

TRITON_TILES = [
    triton.Config({"tile_m": m, "tile_n": n, "tile_k": k}, num_warps=warps, num_stages=stages)
    for (m, n, warps), (k, stages) in product(
        [(128, 256, 8), (256, 128, 8), (128, 128, 4), (128, 128, 8)], [(32, 4), (64, 3), (64, 4)]
    )
]

BARE_MMA = r"""
extern "C" __global__ void bare_mma(const uint4* values, float* out, int turns) {
  const uint4 a = values[threadIdx.x], b = values[blockDim.x + threadIdx.x];
  float acc[16][4] = {};
  for (int turn = 0; turn < turns; ++turn) {
    for (float(&c)[4] : acc) {
      asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3},"
                   "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                   : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                   : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    }
  }
  float sum = 0;
  for (float(&c)[4] : acc) sum += c[0] + c[1] + c[2] + c[3];
  out[blockIdx.x * blockDim.x + threadIdx.x] = sum;
}
"""


@triton.autotune(TRITON_TILES, key=["m", "n", "k"])  # type: ignore[untyped-decorator]
@triton.jit  # type: ignore[untyped-decorator]
def triton_kernel(  # type: ignore[no-untyped-def]
    a, w, out, m, n, k, tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr
):
    """out = a @ w.T, for whole tiles, in raster groups of eight rows of tiles."""
    group, index = tl.program_id(0) // (8 * n // tile_n), tl.program_id(0) % (8 * n // tile_n)
    rows = (8 * group + index % 8) * tile_m + tl.arange(0, tile_m)[:, None]
    columns = index // 8 * tile_n + tl.arange(0, tile_n)[None, :]
    a += rows * k + tl.arange(0, tile_k)[None, :]
    w += columns * k + tl.arange(0, tile_k)[:, None]
    acc = tl.zeros((tile_m, tile_n), tl.float32)
    for _ in range(k // tile_k):
        acc = tl.dot(tl.load(a), tl.load(w), acc)
        a += tile_k
        w += tile_k
    tl.store(out + rows * n + columns, acc.to(tl.bfloat16))


def triton_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    triton_kernel[lambda tile: (m // tile["tile_m"] * n // tile["tile_n"],)](a, b, out, m, n, k)
    return out


def bare_mma(shape: Shape) -> Callable[[], object]:
    """As many MMAs as the GEMM has, on values that stay in registers."""
    units, threads = torch.cuda.get_device_properties().multi_processor_count, 256
    turns = shape[0] * shape[1] * shape[2] // (16 * 16 * 8 * 16 * units * threads // 32)
    kernel = torch.cuda._compile_kernel(BARE_MMA, "bare_mma")
    arguments = [random(2 * threads, 8), torch.empty(units * threads, device="cuda"), turns]
    return partial(kernel, grid=(units, 1, 1), block=(threads, 1, 1), args=arguments)


def dense() -> Iterator[Row]:
    for shape in DENSE:
        pairs = operand_pairs(shape, "nt")
        a, b = pairs[0]
        contenders: dict[str, Calls] = {
            name: [partial(wf.gemm, *pair, always_check=forced) for pair in pairs]
            for name, forced in CHECKS.items()
        }
        torch.testing.assert_close(triton_matmul(a, b), a @ b, rtol=0.01, atol=0.1)
        contenders["triton"] = [partial(triton_matmul, *pair) for pair in pairs]
        contenders["bare mma.sync"] = [bare_mma(shape)]
        contenders["cublas"] = [partial(torch.mm, *pair) for pair in pairs]
        yield "gemm", shape, checked_and_timed(contenders, a.float() @ b.float())


def grouped() -> Iterator[Row]:
    for shape, groups, skewed in GROUPED[:4]:
        x = Experts(shape, groups, skewed)
        contenders: dict[str, Calls] = {
            name: [partial(wf.grouped_gemm, x.a, x.w.mT, x.offs, always_check=forced)]
            for name, forced in CHECKS.items()
        }
        yield f"grouped {x.label}", shape, checked_and_timed(contenders, x.expected(x.w))


def four_bit() -> Iterator[Row]:
    n, k = FOUR_BIT_LAYER
    q = wf.quantize_4bit(random(n, k))
    copies = [q.to("cuda", copy=True) for _ in cold_copies(q.nbytes, on_gpu=True)]
    w = wf.dequantize_4bit(q, dtype=torch.float32)
    for m in FOUR_BIT_TOKENS:
        pairs = operand_pairs((m, n, k), "nt")
        a = pairs[0][0]
        contenders: dict[str, Calls] = {
            "wavefit": [partial(wf.gemm_4bit, a, copy) for copy in copies],
            "dense": [partial(wf.gemm, *pair) for pair in pairs],
            "floor": reads(q.nbytes),
        }
        yield "gemm4", (m, n, k), checked_and_timed(contenders, a.float() @ w.t())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    rows = (row for part in (dense, grouped, four_bit) for row in part())
    write_results(parser.parse_args().output, rows)


if __name__ == "__main__":
    main()
