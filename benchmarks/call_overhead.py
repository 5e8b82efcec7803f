"""Times how long eager calls occupy the host, beside PyTorch's own.

On the CPU the operands are so small that nearly all of the time is the host's. On a GPU they are a
model's, and each batch of calls is timed before the device has finished it.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

import wavefit as wf

BATCH = 50
"""Few enough calls that a GPU's queue of launches never fills."""

Calls = dict[str, Callable[[Tensor], object]]
"""The first is PyTorch's."""


def layer(scheme: Literal["nf4", "fp8"] | None, n: int, k: int, device: str) -> nn.Module:
    model = nn.Sequential(nn.Linear(k, n, bias=False, device=device, dtype=torch.bfloat16))
    return (wf.torch.convert(model, scheme) if scheme else model)[0].requires_grad_(False)


def microseconds(call: Callable[[Tensor], object], inputs: list[Tensor]) -> float:
    if inputs[0].is_cuda:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for x in inputs:
        call(x)
    return (time.perf_counter() - start) / len(inputs) * 1e6


def compare(title: str, calls: Calls, batches: list[list[Tensor]]) -> None:
    """The calls take turns, so that a change in the host's speed reaches them all."""
    rounds = [[microseconds(call, batch) for call in calls.values()] for batch in batches]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print(title)
    for name, each in zip(calls, times, strict=True):
        print(f"  {name:28} {each:6.1f} us {each / times[0]:6.2f}")


def with_backward(call: Callable[[Tensor], Any], grad: Tensor, x: Tensor) -> object:
    return torch.autograd.grad(call(x), x, grad)


def compare_layers(m: int, n: int, k: int, device: str) -> None:
    layers: Calls = {
        "nn.Linear": layer(None, n, k, device),
        "Linear4bit": layer("nf4", n, k, device),
        "LinearFP8": layer("fp8", n, k, device),
    }
    x = torch.randn(1, m, k, device=device).bfloat16().requires_grad_()
    batches = [[x] * BATCH] * 60
    modes: dict[str, AbstractContextManager[Any]] = {
        "without gradients": torch.no_grad(),
        "with gradients": nullcontext(),
        "with gradients, under autocast": torch.autocast(x.device.type, torch.bfloat16),
    }
    for name, mode in modes.items():
        with mode:
            compare(f"{m}x{n}x{k} {name}", layers, batches)
    grad = x.new_ones(1, m, n)
    steps: Calls = {name: partial(with_backward, call, grad) for name, call in layers.items()}
    compare(f"{m}x{n}x{k} forward and backward", steps, batches[:20])


def compare_functions(n: int, k: int, device: str) -> None:
    w = torch.randn(n, k, device=device).bfloat16()
    b, q = w.t(), wf.quantize_4bit(w)
    operator, weight = torch.ops.wavefit.gemm_4bit.default, wf.torch.functional.weight_arguments(q)
    calls: Calls = {
        "torch.matmul": lambda x: torch.matmul(x, b),
        "wf.gemm": lambda x: wf.gemm(x, b),
        "wf.gemm_4bit": lambda x: wf.gemm_4bit(x, q),
        "functional.gemm_4bit": lambda x: wf.torch.functional.gemm_4bit(x, q),
        "torch.ops.wavefit.gemm_4bit": lambda x: operator(x, *weight),
    }
    rows = torch.randn(20 * BATCH + 1, k, device=device).bfloat16()
    compare(f"1x{n}x{k} functions", calls, [[rows[:1]] * BATCH] * 60)
    if rows.is_cuda:  # the CPU makes no plans
        sizes = (torch.randperm(20 * BATCH) + 2).view(-1, BATCH).tolist()
        batches = [[rows[:m] for m in batch] for batch in sizes]
        planned = dict(list(calls.items())[:3])
        compare(f"Mx{n}x{k} functions, with a new M up to {len(rows)} each time", planned, batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shapes = [(1, 16, 64)] if device == "cpu" else [(1, 4096, 4096), (16, 4096, 14336)]
    print("Each line has the median time of a call, and its ratio to PyTorch's.")
    for shape in shapes:
        compare_layers(*shape, device)
    compare_functions(*shapes[0][1:], device)


if __name__ == "__main__":
    main()
