"""The operations with gradients and autocast, on top of `torch.ops.wavefit`.

They have the arguments of their namesakes in `wavefit`, less those that write in place. A call that
nothing observes goes straight to the operator's kernel.
"""

# Operators are untyped.
# mypy: warn-return-any=False

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from wavefit._arrays import dtype_name
from wavefit._format4bit import Format4bit
from wavefit._gemm import as_experts, refuse_scales
from wavefit._moe import Experts, Layer, options_of
from wavefit._preshuffled import PreshuffledWeight
from wavefit._weight4bit import Weight4bit
from wavefit.torch.ops import dense, four_bit, layouts, scaled
from wavefit.torch.ops.eager import unobserved
from wavefit.torch.ops.moe import experts_arguments, for_target
from wavefit.torch.ops.registry import ops, torch_dtype

__all__ = [
    "cast_transpose",
    "dequantize_4bit",
    "dequantize_8bit",
    "gemm",
    "gemm_4bit",
    "gemm_list",
    "grouped_gemm",
    "linear",
    "moe",
    "preshuffle",
    "quantize_4bit",
    "quantize_8bit",
    "scaled_gemm",
    "transpose",
    "unshuffle",
    "weight_arguments",
]


class _Rounded(torch.autograd.Function):
    """Marks what was rounded from activations, so that their gradient is not dropped in silence."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, result: Tensor) -> Tensor:
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise ValueError(
            "rounding to 8 bits has no gradient. Give wavefit.torch.functional.scaled_gemm the "
            "input before it is quantised, or detach that."
        )


def _marked(source: Tensor, result: Tensor) -> Tensor:
    """Quantising a leaf, such as a parameter, makes a frozen copy of it."""
    if is_compiling() or source.grad_fn is None:
        return result
    return _Rounded.apply(source, result)


def _optional_dtype(dtype: Any) -> torch.dtype | None:
    return None if dtype is None else torch_dtype(dtype)


def weight_arguments(weight: Weight4bit | PreshuffledWeight | Tensor) -> tuple[Any, ...]:
    """A weight as the run of arguments that `torch.ops.wavefit` takes for it."""
    if isinstance(weight, Weight4bit):
        return four_bit.weight_arguments(weight)
    return scaled.weight_arguments(weight)


def transpose(
    x: Tensor,
    perm: Sequence[int] | None = None,
    *,
    bits: int | None = None,
    nibble_order: str = "high",
) -> Tensor:
    if unobserved(x):
        return layouts.transpose(x, perm, bits=bits, nibble_order=nibble_order)
    return ops.transpose.default(x, perm, bits, nibble_order)


def cast_transpose(x: Tensor, scale: Tensor | float, dtype: Any) -> tuple[Tensor, Tensor, Tensor]:
    if unobserved(x):
        return layouts.cast_transpose(x, scale, dtype)
    if not isinstance(scale, Tensor):
        scale = x.new_full((1,), scale, dtype=torch.float32)
    y, y_t, amax = ops.cast_transpose.default(x, scale, torch_dtype(dtype))
    return _marked(x, y), _marked(x, y_t), amax


def quantize_8bit(a: Tensor, dtype: Any, *, scaling: str = "row") -> tuple[Tensor, Tensor]:
    if unobserved(a):
        return layouts.quantize_8bit(a, dtype, scaling=scaling)
    a8, scale = ops.quantize_8bit.default(a, torch_dtype(dtype), scaling)
    return a8, _marked(a, scale)


def dequantize_8bit(
    weight: Tensor | PreshuffledWeight, scale: Tensor, *, dtype: Any = torch.bfloat16
) -> Tensor:
    """`weight * scale`, for [N, K] or [G, N, K] under any scaling that `scaled_gemm` takes."""
    return ops.dequantize_8bit.default(*scaled.weight_arguments(weight), scale, torch_dtype(dtype))


def preshuffle(w: Tensor) -> PreshuffledWeight:
    return PreshuffledWeight(ops.preshuffle.default(w), w.shape, dtype_name(w.dtype))


def unshuffle(weight: PreshuffledWeight) -> Tensor:
    if not isinstance(weight, PreshuffledWeight):
        raise TypeError(f"weight is a {type(weight).__name__}, but must be a PreshuffledWeight")
    return ops.unshuffle.default(*scaled.weight_arguments(weight))


def quantize_4bit(
    w: Tensor, *, code: str = "nf4", block_size: int = 64, nested: bool = True
) -> Weight4bit:
    arrays = ops.quantize_4bit.default(w, code, block_size, nested)
    form = Format4bit(tuple(w.shape), dtype_name(w.dtype), code, block_size, nested)
    return Weight4bit(form, {four_bit.ARRAYS[i]: array for i, array in enumerate(arrays)})


def dequantize_4bit(q: Weight4bit, *, dtype: Any = None) -> Tensor:
    arguments = four_bit.weight_arguments(q)
    return ops.dequantize_4bit.default(
        *arguments, torch_dtype(q._format.dtype if dtype is None else dtype)
    )


def gemm_4bit(
    a: Tensor,
    q: Weight4bit,
    bias: Tensor | None = None,
    *,
    transpose: bool = True,
    batch_invariant: bool = False,
) -> Tensor:
    """Gradients reach `a` and `bias`."""
    return four_bit.linear(a, four_bit.weight_arguments(q), bias, (transpose, batch_invariant))


linear = gemm_4bit


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: Any = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Gradients reach `a`, `b` and `bias`."""
    return dense.gemm(a, b, bias, _optional_dtype(out_dtype), batch_invariant)


def gemm_list(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    bias: Sequence[Tensor | None] | None = None,
    *,
    out_dtype: Any = None,
    batch_invariant: bool = False,
) -> list[Tensor]:
    """Gradients reach every entry of `a`, `b` and `bias`."""
    if len(a) == 0 or unobserved(*a, *b, *(bias or ())):
        return dense.gemm_list(a, b, bias, out_dtype=out_dtype, batch_invariant=batch_invariant)
    # Autograd does not look into a list that holds None.
    biases = [a[0].new_zeros(()) if addend is None else addend for addend in bias or ()]
    return ops.gemm_list.default(
        list(a), list(b), biases, _optional_dtype(out_dtype), batch_invariant
    )


def scaled_gemm(
    a: Tensor,
    weight: Tensor | PreshuffledWeight,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    out_dtype: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """An `a` of 16 or 32 bits is quantised to suit an 8-bit weight, under `scale_a` if given.

    Such an `a` gives the result its type, and gets a gradient. So do `bias` and a plain 16-bit
    weight.
    """
    options = _optional_dtype(out_dtype), fast_accum, batch_invariant
    return scaled.linear(a, (*scaled.weight_arguments(weight), scale_a, scale_b), bias, options)


def grouped_gemm(
    a: Tensor,
    b: Tensor | Weight4bit | PreshuffledWeight,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    out_dtype: Any = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    transpose: bool = True,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """Gradients reach `a`, `bias` and a plain 16-bit `b`.

    With an 8-bit `b`, an `a` of 16 or 32 bits is quantised as in `scaled_gemm`.
    """
    out_dtype = _optional_dtype(out_dtype)
    is_direct = unobserved(a, b, scale_a, scale_b, bias)
    options: dict[str, Any] = {
        "offs": offs,
        "bias": bias,
        "out_dtype": out_dtype,
        "batch_invariant": batch_invariant,
    }
    if isinstance(b, PreshuffledWeight) or (isinstance(b, Tensor) and b.dtype.itemsize == 1):
        weight = as_experts(b, transpose)
        if is_direct:
            return scaled.grouped_matmul(
                a, weight, scale_a, scale_b, fast_accum=fast_accum, **options
            )
        rest = scale_a, scale_b, offs, bias, out_dtype, fast_accum, batch_invariant
        return ops.grouped_scaled_gemm.default(a, *scaled.weight_arguments(weight), *rest)
    refuse_scales(scale_a, scale_b)
    if is_direct:
        return dense.grouped_gemm(a, b, transpose=transpose, **options)
    if isinstance(b, Weight4bit):
        arguments = four_bit.weight_arguments(b)
        return ops.grouped_gemm_4bit.default(
            a, *arguments, offs, bias, transpose, out_dtype, batch_invariant
        )
    return ops.grouped_gemm.default(a, b, offs, bias, out_dtype, batch_invariant)


def moe(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    up: Tensor | Weight4bit | PreshuffledWeight,
    down: Tensor | Weight4bit | PreshuffledWeight,
    *,
    activation: str = "swiglu",
    up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate: Tensor | None = None,
    interleaved: bool = False,
    alpha: float | None = None,
    limit: float | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Gradients reach `x`, `weights`, the biases, and experts that are plain tensors of 16 bits."""
    options = options_of(activation, interleaved, alpha, limit, batch_invariant)
    both = Experts(up, up_scale, up_bias, gate), Experts(down, down_scale, down_bias)
    operands = x, indices, weights, *both[0], *both[1]
    if unobserved(*operands):
        return Layer(
            x, indices, weights, for_target(x, both[0]), for_target(x, both[1]), options
        ).forward()
    saves = torch.is_grad_enabled() and any(
        each.requires_grad for each in operands if isinstance(each, Tensor)
    )
    experts = *experts_arguments(both[0]), *experts_arguments(both[1])
    return ops.moe.default(x, indices, weights, *experts, *options, saves)[0]
