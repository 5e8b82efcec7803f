"""The operators that move or cast elements: transposes, 8-bit types and preshuffles."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wavefit import _eight_bit, _preshuffled, _transpose
from wavefit._arrays import dtype_name
from wavefit._preshuffled import CELL_ROWS, PreshuffledWeight, checked_dtype
from wavefit._tracing import untraced
from wavefit.torch.ops.registry import define, ops, require_on

transpose = untraced(_transpose.transpose)
cast_transpose = untraced(_eight_bit.cast_transpose)
quantize_8bit = untraced(_eight_bit.quantize_8bit)
preshuffle = untraced(_preshuffled.preshuffle)
unshuffle = untraced(_preshuffled.unshuffle)


def preshuffled(data: Tensor, shape: Sequence[int], dtype: torch.dtype) -> PreshuffledWeight:
    """From an operator's arguments."""
    require_on(data.device, data, "the preshuffled data", torch.uint8)
    return PreshuffledWeight(data.contiguous(), shape, checked_dtype(dtype, "the weight"))


def _transpose_fake(x: Tensor, perm: Any = None, bits: Any = None, **_: Any) -> Tensor:
    axes, width = _transpose.checked_perm(perm, x.shape), _transpose.checked_bits(bits)
    return x.new_empty(_transpose.transposed_shape(x.shape, axes, width))


def _transpose_gradient(call: Any, grad: Tensor) -> Any:
    if call.bits == 4:
        raise ValueError("x requires a gradient, but a transpose of nibbles has none")
    axes = _transpose.checked_perm(call.perm, call.x.shape)
    return ops.transpose(grad, [axes.index(axis) for axis in range(len(axes))])


def _cast_transpose_fake(x: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    swapped = (*x.shape[:-2], *reversed(x.shape[-2:]))
    amax = x.new_empty((), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(swapped, dtype=dtype), amax


def _quantize_fake(a: Tensor, dtype: torch.dtype, scaling: str = "row") -> tuple[Tensor, Tensor]:
    _eight_bit.checked_scaling(scaling)
    scales = a.new_empty(_eight_bit.scales_shape(a.shape, scaling), dtype=torch.float32)
    return a.new_empty(a.shape, dtype=dtype), scales


def _preshuffle_fake(w: Tensor) -> Tensor:
    if w.ndim not in (2, 3):
        raise ValueError(f"w has shape {list(w.shape)}, but must be [N, K] or [G, N, K]")
    checked_dtype(dtype_name(w.dtype), "w")
    rows = (w.shape[-2] + CELL_ROWS - 1) // CELL_ROWS * CELL_ROWS
    step = _preshuffled.pitch_multiple()
    pitch = (w.shape[-1] * w.itemsize + step - 1) // step * step
    return w.new_empty((math.prod(w.shape[:-2]) * rows * pitch,), dtype=torch.uint8)


define(
    'transpose(Tensor x, int[]? perm=None, int? bits=None, str nibble_order="high") -> Tensor',
    transpose,
    _transpose_fake,
    {"x": _transpose_gradient},
)
define(
    "cast_transpose(Tensor x, Tensor scale, ScalarType dtype) -> (Tensor, Tensor, Tensor)",
    cast_transpose,
    _cast_transpose_fake,
)
define(
    'quantize_8bit(Tensor a, ScalarType dtype, str scaling="row") -> (Tensor, Tensor)',
    quantize_8bit,
    _quantize_fake,
)
define("preshuffle(Tensor w) -> Tensor", lambda w: preshuffle(w).data, _preshuffle_fake)
define(
    "unshuffle(Tensor data, SymInt[] shape, ScalarType dtype) -> Tensor",
    lambda data, shape, dtype: unshuffle(preshuffled(data, shape, dtype)),
    lambda data, shape, dtype: data.new_empty(shape, dtype=dtype),
)
