"""A call of every operator, each with a reference in float64 that autograd can differentiate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from expert_layers import Layer, expert_loop
from packed_weights import FORMATS, random_plain
from scaled import scales_for

import wavefit as wf
from support import decode, random_weight

F = wf.torch.functional
FP8 = torch.float8_e4m3fn
ENDS = [5, 5, 19]
"""Of three groups, along an axis of 24. The second is empty, and a tail is left."""


@dataclass
class Case:
    call: Callable
    inputs: list
    """What gradients reach. The first has an axis of tokens, which is its first."""
    reference: Callable
    limit: float = 8e-3
    """Of the result's error. Gradients never see a quantised input, so theirs is always this."""


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def ends_on(device):
    return torch.tensor(ENDS, dtype=torch.int32, device=device)


def grouped(a, b, bias=None):
    """The four forms, from masks."""
    if a.ndim == b.ndim == 3:
        return a @ b + (0 if bias is None else bias.reshape(-1, 1, b.shape[-1]))
    length = a.shape[0] if b.ndim == 3 else b.shape[1] if a.ndim == 3 else a.shape[1]
    index, ends = torch.arange(length, device=a.device), ends_on(a.device)[:, None]
    masks = ((index < ends) & (index >= ends.roll(1).index_fill(0, index[:1], 0))).double()
    if b.ndim == 3:
        return ((a @ b + bias.reshape(-1, 1, b.shape[-1])) * masks[:, :, None]).sum(0)
    if a.ndim == 3:
        return ((a @ b + (bias[:, :, None] if bias.ndim == 2 else bias)) * masks[:, None]).sum(0)
    return (a * masks[:, None]) @ b + bias.reshape(-1, 1, b.shape[-1])


def dense_case(device, a, b, bias, transposed=False, **options):
    b = normal(device, *b)
    inputs = [normal(device, *a), b.mT.contiguous().mT if transposed else b, normal(device, *bias)]
    return Case(lambda *x: F.gemm(*x, **options), inputs, lambda a, b, bias: a @ b + bias)


def grouped_case(device, a, b, bias, transposed=False):
    offs, b = None if len(a) == len(b) == 3 else ends_on(device), normal(device, *b)
    inputs = [normal(device, *a), b.mT.contiguous().mT if transposed else b, normal(device, *bias)]
    return Case(lambda a, b, bias: F.grouped_gemm(a, b, offs, bias), inputs, grouped)


def list_case(device):
    shapes = [(24, 16), (3, 40), (16, 8), (40, 5), (5,)]
    return Case(
        lambda a0, a1, b0, b1, bias: joined(F.gemm_list([a0, a1], [b0, b1], [None, bias])),
        [normal(device, *shape) for shape in shapes],
        lambda a0, a1, b0, b1, bias: joined([a0 @ b0, a1 @ b1 + bias]),
    )


def joined(results):
    return torch.cat([y.flatten() for y in results])


def four_bit_case(device, groups=(), transpose=True, nested=True, packed=None):
    shape, offs = (*groups, 40, 96) if transpose else (*groups, 96, 40), ends_on(device)
    if packed:
        plain = random_plain(shape, device, **FORMATS[packed])
        q, w = plain.pack(), plain.values()
    else:
        q = random_weight(shape, device, nested=nested)
        w = decode(q).double()
    w = w.mT if transpose else w
    inputs = [normal(device, 24, 96), normal(device, *groups, 40, dtype=torch.float32)]
    if groups:
        return Case(
            lambda a, bias: F.grouped_gemm(a, q, offs, bias, transpose=transpose),
            inputs,
            lambda a, bias: grouped(a, w, bias),
        )
    return Case(
        lambda a, bias: F.gemm_4bit(a, q, bias, transpose=transpose),
        inputs,
        lambda a, bias: a @ w + bias,
    )


def scaled_case(device, dtype, scaling, groups=(), shuffled=True, static=False):
    w = torch.randn(*groups, 136, 200, device=device)
    w = (w * 30).clamp(-127, 127).to(dtype) if dtype == torch.int8 else w.to(dtype)
    scale, values = scales_for(w, scaling, 128)
    weight, offs = wf.preshuffle(w) if shuffled else w.mT if groups else w, ends_on(device)
    scale_a = torch.tensor(0.04, device=device) if static else None
    inputs = [normal(device, 24, 200), normal(device, *groups, 136)]
    limit = {torch.int8: 2e-2, torch.bfloat16: 8e-3}.get(dtype, 5e-2)
    if groups:
        return Case(
            lambda a, bias: F.grouped_gemm(a, weight, offs, bias, scale_a=scale_a, scale_b=scale),
            inputs,
            lambda a, bias: grouped(a, values.mT, bias),
            limit,
        )
    return Case(
        lambda a, bias: F.scaled_gemm(a, weight, scale_a, scale, bias),
        inputs,
        lambda a, bias: a @ values.t() + bias,
        limit,
    )


def plain_scaled_case(device):
    inputs = [normal(device, 24, 2, 32), normal(device, 16, 32)]
    return Case(F.scaled_gemm, inputs, lambda a, w: a @ w.t())


def moe_case(device, kind):
    layer = Layer(kind, device, biases=True)
    x, indices, weights = layer.tokens(40)
    names = ["up_bias", "down_bias", *(["up", "down"] if kind == "dense" else [])]

    def call(function, operands, x, weights, *own):
        routed = x, indices[: len(x)], weights[: len(x)]
        return function(*routed, **operands | dict(zip(names, own, strict=True)))

    inputs = [x[:24].clone(), weights, *(layer.arguments[name] for name in names)]
    calls = partial(call, F.moe, layer.arguments), partial(call, expert_loop, layer.values)
    return Case(calls[0], inputs, calls[1])


def transpose_case(device):
    inputs = [normal(device, 24, 3, 5)]
    return Case(lambda x: F.transpose(x, (1, -1, 0)), inputs, lambda x: x.permute(1, 2, 0))


CASES = {
    "transpose": transpose_case,
    "gemm": lambda d: dense_case(d, (24, 32), (32, 40), (40,)),
    "gemm-linear": lambda d: dense_case(d, (24, 3, 32), (32, 40), (3, 1), transposed=True),
    "gemm-fp32": lambda d: dense_case(d, (24, 32), (32, 40), (), out_dtype="fp32"),
    "gemm-broadcast": lambda d: dense_case(d, (24, 1, 4, 32), (3, 32, 8), (3, 1, 8)),
    "gemm-vector-a": lambda d: dense_case(d, (32,), (3, 32, 8), (8,)),
    "gemm-vector-b": lambda d: dense_case(d, (24, 5, 32), (32,), (5,)),
    "grouped-m": lambda d: grouped_case(d, (24, 32), (3, 32, 16), (3, 16), transposed=True),
    "grouped-m-shared": lambda d: grouped_case(d, (24, 32), (3, 32, 16), (16,)),
    "grouped-k": lambda d: grouped_case(d, (16, 24), (24, 8), (3, 8)),
    "grouped-n": lambda d: grouped_case(d, (3, 16, 32), (32, 24), (3, 16), transposed=True),
    "grouped-n-shared": lambda d: grouped_case(d, (3, 16, 32), (32, 24), (24,)),
    "grouped-batches": lambda d: grouped_case(d, (3, 16, 32), (3, 32, 8), (8,)),
    "list": list_case,
    "4bit": four_bit_case,
    "4bit-untransposed": lambda d: four_bit_case(d, transpose=False, nested=False),
    "grouped-4bit": lambda d: four_bit_case(d, (3,)),
    "grouped-4bit-untransposed": lambda d: four_bit_case(d, (3,), transpose=False),
    "packed": lambda d: four_bit_case(d, packed="int4 g32 zeros fp16"),
    "grouped-packed": lambda d: four_bit_case(d, (3,), packed="nvfp4"),
    "scaled-block": lambda d: scaled_case(d, FP8, "block"),
    "scaled-int8": lambda d: scaled_case(d, torch.int8, "row", shuffled=False),
    "scaled-int8-static": lambda d: scaled_case(d, torch.int8, "row", static=True),
    "scaled-static": lambda d: scaled_case(d, FP8, "tensor", static=True),
    "scaled-bf16": lambda d: scaled_case(d, torch.bfloat16, None),
    "scaled-bf16-plain": plain_scaled_case,
    "grouped-block": lambda d: scaled_case(d, FP8, "block", (3,)),
    "grouped-int8": lambda d: scaled_case(d, torch.int8, "row", (3,), shuffled=False),
    "grouped-preshuffled-bf16": lambda d: scaled_case(d, torch.bfloat16, None, (3,)),
    "moe": lambda d: moe_case(d, "dense"),
    "moe-4bit": lambda d: moe_case(d, "nf4"),
}
ONE_OF_EACH = [
    *("transpose", "gemm-linear", "grouped-m", "list"),
    *("4bit", "grouped-4bit", "packed", "grouped-packed", "scaled-block", "grouped-block"),
    *("moe", "moe-4bit"),
]


def with_gradients(call, inputs, dtype=None):
    """The result, and then each input's gradient under the same random one of the result."""
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    y = call(*leaves)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [y.detach(), *torch.autograd.grad(y, leaves, grad.to(y.device, y.dtype))]
