"""Times the scaled GEMM on a GPU beside PyTorch's and a plain read of the weight, to a CSV."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import wavefit as wf
from recording import Row, Times, write_results
from wavefit._timing import Calls, cold_copies, median_microseconds, read_memory
from wavefit.cli.references import relative_error, rescale

# DeepSeek-R1's down projection, its slice for eight cards, and its first attention projection.
SHAPES = [
    *((m, 7168, 18432) for m in (1, 16, 64, 256, 1024, 4096)),
    (32, 7168, 2304),
    (32, 2112, 7168),
    (4096, 2112, 7168),
]
# The type, and the scalings of the activations and the weight.
KINDS = {
    "fp8 row": ("fp8", "row", "row"),
    "fp8 block": ("fp8", "1x128", "128x128"),
    "int8 row": ("int8", "row", "row"),
}


def peers(
    kind: str, a: torch.Tensor, weights: list[torch.Tensor], *scales: torch.Tensor
) -> dict[str, Calls]:
    if kind == "int8 row":
        return {"torch unscaled": [partial(torch._int_mm, a, w.t()) for w in weights]}

    def scaled_mm(scale_a: torch.Tensor, scale_b: torch.Tensor, fast: bool) -> Calls:
        matmul = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast)
        return [partial(matmul, a, w.t(), scale_a, scale_b) for w in weights]

    found = {"torch": scaled_mm(scales[0], scales[1].t(), False)}
    if kind == "fp8 row":
        one = torch.ones(1, device=a.device)
        found["torch fast_accum"] = scaled_mm(scales[0], scales[1].t(), True)
        found["torch per-tensor"] = scaled_mm(one, one, False)
        found["torch per-tensor fast_accum"] = scaled_mm(one, one, True)
    return found


def runs(name: str, calls: Calls) -> bool:
    try:
        calls[0]()
    except (RuntimeError, ValueError) as error:
        print(f"{name} refuses: {str(error).splitlines()[0]}")
        return False
    return True


def measure(kind: str, m: int, n: int, k: int) -> Times:
    name, of_a, of_w = KINDS[kind]
    dtype = wf.fp8_dtype() if name == "fp8" else name
    a, scale_a = wf.quantize_8bit(torch.randn(m, k, device="cuda"), dtype, scaling=of_a)
    w, scale_w = wf.quantize_8bit(torch.randn(n, k, device="cuda"), dtype, scaling=of_w)
    scale_a = scale_a.t().contiguous().t() if of_a == "1x128" else scale_a  # as PyTorch needs it
    weights = [w.clone() for _ in cold_copies(w.nbytes, on_gpu=True)]
    shuffled = [wf.preshuffle(copy) for copy in weights]
    ours = partial(wf.scaled_gemm, a, scale_a=scale_a, scale_b=scale_w)
    contenders: dict[str, Calls] = {
        "wavefit": [partial(ours, p) for p in shuffled],
        "wavefit plain": [partial(ours, copy) for copy in weights],
    }
    if kind == "fp8 row" and m > 64:  # with fewer tokens it changes nothing
        contenders["wavefit fast_accum"] = [partial(ours, p, fast_accum=True) for p in shuffled]

    expected = rescale(a, scale_a, of_a) @ rescale(w, scale_w, of_w).t()
    for label, calls in contenders.items():
        error = relative_error(calls[0](), expected)
        if not error <= (5e-3 if "fast" in label else 2.5e-3):
            raise RuntimeError(f"{label} is wrong, with an error of {error:.1e}")
    for label, calls in peers(kind, a, weights, scale_a, scale_w).items():
        if runs(label, calls):
            contenders[label] = calls
    contenders["floor"] = [partial(read_memory, copy) for copy in weights]
    return median_microseconds(contenders, on_gpu=True)


def rows(kinds: list[str]) -> Iterator[Row]:
    for kind in kinds:
        for shape in SHAPES:
            yield f"scaled {kind}", shape, measure(kind, *shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    args = parser.parse_args()
    write_results(args.output, rows(args.only))


if __name__ == "__main__":
    main()
