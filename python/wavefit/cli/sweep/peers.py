"""What a user would call without wavefit. Each gives its name and a call, or None."""

import importlib.util
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from wavefit.cli.arguments import Problem

Peer = tuple[str, Callable[[], object]] | None


@cache
def _bitsandbytes() -> Any:
    return importlib.util.find_spec("bitsandbytes") and importlib.import_module("bitsandbytes")


def dense(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool) -> Peer:
    if accumulate:
        return "torch.Tensor.addmm_", partial(out.addmm_, a, b)
    if bias is not None:
        return "torch.addmm", partial(torch.addmm, bias, a, b)
    return (
        ("torch.mm", partial(torch.mm, a, b)) if a.ndim == 2 else ("torch.bmm", partial(a.bmm, b))
    )


def unquantised(a: Tensor, b: Tensor) -> Peer:
    return "torch.mm unquantised", partial(torch.mm, a, b)


def four_bit(problem: Problem, a: Tensor, w: Tensor) -> Peer:
    bnb = _bitsandbytes()
    if not bnb or problem.is_packed:
        return unquantised(a, w.t() if problem.transpose else w)
    packed, state = bnb.functional.quantize_4bit(
        w,
        blocksize=problem.weights_per_scale,
        quant_type=problem.code,
        compress_statistics=problem.nested,
    )
    if problem.transpose:
        return "bitsandbytes", partial(bnb.matmul_4bit, a, packed, state)
    # As its backward pass does.
    return "bitsandbytes", lambda: a @ bnb.functional.dequantize_4bit(packed, state)


def grouped(a: Tensor, b: Tensor, ends: list[int], offs: Tensor, out: Tensor) -> Peer:
    strides = [stride for x in (a, b, out) for stride in x.stride()]
    # Its kernel ends the process on a group that starts off 16 bytes.
    ragged_m = b.ndim == 3 and a.stride(1) == 1
    ragged_k = b.ndim == 2 and a.stride(1) != 1 and b.stride(0) != 1
    if (
        (ragged_m or ragged_k)
        and a.dtype == torch.bfloat16
        and all(stride == 1 or stride % 8 == 0 for stride in strides)
        and a.is_cuda
        and torch.cuda.get_device_capability()[0] in (9, 10)
    ):
        return "torch._grouped_mm", partial(torch._grouped_mm, a, b, offs=offs)
    spans = list(enumerate(slice(*pair) for pair in pairwise([0, *ends])))
    if b.ndim == 2:
        parts = [(a[:, span], b[span], out[group]) for group, span in spans]
    else:
        parts = [(a[span], b[group], out[span]) for group, span in spans if span.start < span.stop]
    return "torch.mm for each group", lambda: [torch.mm(x, y, out=z) for x, y, z in parts]


def scaled(problem: Problem, a: Tensor, w: Tensor, scale_a: Tensor, scale_w: Tensor) -> Peer:
    if a.dtype == torch.int8:
        return "torch._int_mm unscaled", partial(torch._int_mm, a, w.t())
    if problem.scaling not in ("row", "tensor"):
        if any(size % 128 for size in w.shape):
            return None
        scale_a = scale_a.t().contiguous().t()
    matmul = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=problem.fast_accum)
    return "torch._scaled_mm", partial(matmul, a, w.t(), scale_a, scale_w.t())
