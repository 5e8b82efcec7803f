"""Times dense, grouped, packed and many-token NF4 GEMMs on a GPU beside their peers, to a CSV."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

import wavefit as wf
from recording import Row, Times, write_results
from wavefit._frameworks import framework_of
from wavefit._packed import pack
from wavefit._packed_format import FP4_GROUPS, FP4_SCALES, PackedFormat
from wavefit._timing import Calls, cold_copies, median_microseconds, read_memory
from wavefit.cli.packed_weights import plain_rows, random_plain
from wavefit.cli.workloads import group_ends

Shape = tuple[int, int, int]

DENSE: list[tuple[Shape, str]] = [
    *(((4096, 4096, 4096), layout) for layout in ("nt", "nn", "tn", "tt")),
    *(((size, size, size), "nt") for size in (1024, 2048, 8192)),
    ((4096, 4096, 14336), "nt"),
    ((14336, 4096, 8192), "tn"),
    ((2176, 2048, 8192), "nt"),
    ((1, 4096, 4096), "nt"),
    ((16, 28672, 4096), "nt"),
    ((128, 4096, 14336), "nt"),
    ((512, 4096, 14336), "nt"),
    ((4096, 50257, 1600), "nt"),
    ((4095, 4097, 4099), "nt"),
    ((16, 248077, 2560), "nt"),
    ((16, 14336, 4099), "nt"),
]
FOUR_BIT: list[Shape] = [
    *((m, 28672, 4096) for m in (1, 128, 256, 1024, 4096)),
    (1024, 4096, 14336),
    (4096, 4097, 4099),
]
PACKED_GROUPS = {"int4": 128, **FP4_GROUPS, "int8": 4096}
PACKED_LAYER = 28672, 4096
PACKED_TOKENS = 1, 16, 64, 256, 4096
PACKED_BACKWARD_TOKENS = 1024, 4096
# The shape has all groups' tokens as M. Then the groups, and whether they are skewed.
GROUPED: list[tuple[Shape, int, bool]] = [
    ((8192, 14336, 4096), 8, False),
    ((8192, 14336, 4096), 8, True),
    ((32768, 1536, 2048), 128, False),
    ((32768, 1536, 2048), 128, True),
    ((16384, 4096, 7168), 32, True),
    ((16384, 5760, 2880), 32, True),
    ((256, 1536, 2048), 128, True),
]
FOUR_BIT_EXPERTS = [((8, 1536, 2048), 128, False), GROUPED[-1], GROUPED[3]]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def operand_pairs(shape: Shape, layout: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    def matrix(rows: int, columns: int, order: str) -> torch.Tensor:
        return random(rows, columns) if order == "n" else random(columns, rows).t()

    m, n, k = shape
    copies = cold_copies(2 * (m + n) * k, on_gpu=True)
    return [(matrix(m, k, layout[0]), matrix(k, n, layout[1])) for _ in copies]


def reads(nbytes: int) -> Calls:
    return [partial(read_memory, random(nbytes // 2)) for _ in cold_copies(nbytes, on_gpu=True)]


def check(name: str, found: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    error = (found - expected).norm() / expected.norm()
    if not error <= limit:
        raise RuntimeError(f"{name} is wrong, with an error of {error:.1e}")


def checked_and_timed(contenders: dict[str, Calls], expected: torch.Tensor) -> Times:
    """Holds the first call of each of wavefit's contenders to `expected`."""
    for name, calls in contenders.items():
        if name.startswith("wavefit"):
            check(name, torch.as_tensor(calls[0]()), expected, 3.5e-3)
    return median_microseconds(contenders, on_gpu=True)


class Experts:
    """One mixture-of-experts layer's operands."""

    def __init__(self, shape: Shape, groups: int, skewed: bool) -> None:
        m, n, k = shape
        ends = group_ends(m, groups, skewed)
        self.label = f"{groups} {'skewed' if skewed else 'even'}"
        self.spans = [slice(*pair) for pair in pairwise([0, *ends])]
        self.used = len(set(ends) - {0}) / groups
        self.offs = torch.tensor(ends, dtype=torch.int32, device="cuda")
        self.a, self.w = random(m, k), random(groups, n, k)

    def as_list(self) -> Callable[[], torch.Tensor]:
        """The same GEMM, with the groups' sizes known on the host."""
        y = self.a.new_empty(len(self.a), self.w.shape[1])
        a, out = ([whole[span] for span in self.spans] for whole in (self.a, y))

        def call() -> torch.Tensor:
            wf.gemm_list(a, list(self.w.mT), out=out)
            return y

        return call

    def expected(self, w: torch.Tensor) -> torch.Tensor:
        pairs = zip(self.spans, w, strict=True)
        return torch.cat([self.a[span].float() @ expert.float().t() for span, expert in pairs])


def dense() -> Iterator[Row]:
    for shape, layout in DENSE:
        pairs = operand_pairs(shape, layout)
        contenders: dict[str, Calls] = {
            "wavefit": [partial(wf.gemm, *pair) for pair in pairs],
            "cublas": [partial(torch.mm, *pair) for pair in pairs],
        }
        a, b = pairs[0]
        if shape[0] <= 128:
            contenders["floor"] = reads(b.nbytes)
        yield f"gemm {layout}", shape, checked_and_timed(contenders, a.float() @ b.float())


def quantized(q: wf.Weight4bit, w: torch.Tensor, m: int, transpose: bool) -> Times:
    """`w` has the values of `q`."""
    n, k = w.shape
    pairs = operand_pairs((m, n, k), "nt") if transpose else operand_pairs((m, k, n), "nn")
    a = pairs[0][0]
    ours = partial(wf.gemm_4bit, a, transpose=transpose)
    copies = cold_copies(q.nbytes, on_gpu=True)
    contenders: dict[str, Calls] = {
        "wavefit": [partial(ours, q.to("cuda", copy=True)) for _ in copies],
        "cublas": [partial(torch.mm, *pair) for pair in pairs],
    }
    if m <= 64:
        contenders["floor"] = reads(q.nbytes)
    return checked_and_timed(contenders, a.float() @ (w.t() if transpose else w))


def four_bit() -> Iterator[Row]:
    for transpose in (True, False):
        for m, n, k in FOUR_BIT:
            q = wf.quantize_4bit(random(n, k) if transpose else random(k, n))
            times = quantized(q, wf.dequantize_4bit(q, dtype=torch.float32), m, transpose)
            yield "gemm4" if transpose else "gemm4 untransposed", (m, n, k), times


def packed() -> Iterator[Row]:
    n, k = PACKED_LAYER
    for code, group_size in PACKED_GROUPS.items():
        form = PackedFormat((n, k), code, group_size, FP4_SCALES.get(code, "bfloat16"))
        codes = torch.randint(256, (n, k), device="cuda", dtype=torch.uint8)
        plain = random_plain(form, codes, framework_of(codes, "codes"), "cuda")
        q, w = pack(plain), plain_rows(plain, slice(None)).float()
        for m in PACKED_TOKENS:
            yield code, (m, n, k), quantized(q, w, m, True)
        for m in PACKED_BACKWARD_TOKENS:
            yield f"{code} untransposed", (m, k, n), quantized(q, w, m, False)


def grouped() -> Iterator[Row]:
    for shape, groups, skewed in GROUPED:
        x = Experts(shape, groups, skewed)
        contenders: dict[str, Calls] = {
            "wavefit": [partial(wf.grouped_gemm, x.a, x.w.mT, x.offs)],
            "wavefit list": [x.as_list()],
            "torch": [partial(torch._grouped_mm, x.a, x.w.mT, x.offs)],
            "dense": [partial(torch.mm, x.a, x.w[0].t())],
            "floor": reads(int(x.used * x.w.nbytes)),
        }
        yield f"grouped {x.label}", shape, checked_and_timed(contenders, x.expected(x.w))
        if shape[0] >= 32768:
            dy = random(*shape[:2]).t()
            contenders = {
                "wavefit": [partial(wf.grouped_gemm, dy, x.a, x.offs)],
                "torch": [partial(torch._grouped_mm, dy, x.a, x.offs)],
                "dense": contenders["dense"],
            }
            expected = torch.stack([dy[:, span].float() @ x.a[span].float() for span in x.spans])
            yield f"gradient {x.label}", shape, checked_and_timed(contenders, expected)


def four_bit_experts() -> Iterator[Row]:
    for shape, groups, skewed in FOUR_BIT_EXPERTS:
        x = Experts(shape, groups, skewed)
        q = wf.quantize_4bit(x.w)
        used_bytes = int(x.used * q.nbytes)
        copies = [q.to("cuda", copy=True) for _ in cold_copies(used_bytes, on_gpu=True)]
        contenders: dict[str, Calls] = {
            "wavefit": [partial(wf.grouped_gemm, x.a, copy, x.offs) for copy in copies],
            "torch": [partial(torch._grouped_mm, x.a, x.w.mT, x.offs)],
            "floor": reads(used_bytes),
        }
        expected = x.expected(wf.dequantize_4bit(q, dtype=torch.float32))
        yield f"grouped 4-bit {x.label}", shape, checked_and_timed(contenders, expected)


def main() -> None:
    parts: dict[str, Callable[[], Iterator[Row]]] = {
        part.__name__: part for part in (dense, four_bit, packed, grouped, four_bit_experts)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    write_results(args.output, (row for part in args.only for row in parts[part]()))


if __name__ == "__main__":
    main()
