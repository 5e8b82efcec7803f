"""Times eager calls on operands so small that nearly all of the time is the host's."""

import argparse
import timeit
from collections.abc import Callable
from typing import Literal

import torch
from torch import nn

import wavefit as wf


def layer(scheme: Literal["nf4", "fp8"] | None, device: str) -> nn.Module:
    model = nn.Sequential(nn.Linear(64, 16, bias=False, device=device, dtype=torch.bfloat16))
    return (wf.torch.convert(model, scheme) if scheme else model)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

    x = torch.randn(1, 1, 64, device=device).bfloat16()
    dense, four_bit, eight_bit = layer(None, device), layer("nf4", device), layer("fp8", device)
    q = wf.quantize_4bit(dense.weight)
    operator, weight = torch.ops.wavefit.gemm_4bit.default, wf.torch.functional.weight_arguments(q)
    calls: dict[str, Callable[[], object]] = {
        "nn.Linear": lambda: dense(x),
        "Linear4bit": lambda: four_bit(x),
        "LinearFP8": lambda: eight_bit(x),
        "functional.gemm_4bit": lambda: wf.torch.functional.gemm_4bit(x, q),
        "wf.gemm_4bit": lambda: wf.gemm_4bit(x, q),
        "torch.ops.wavefit.gemm_4bit": lambda: operator(x, *weight),
    }
    rounds = [[timeit.timeit(call, number=100) for call in calls.values()] for _ in range(100)]
    for name, seconds in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"{name:28} {min(seconds) / 100 * 1e6:5.1f} us")


if __name__ == "__main__":
    main()
