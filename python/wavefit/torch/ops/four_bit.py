"""The 4-bit operations as operators, which take a weight as its arrays and its format."""

import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from wavefit import _four_bit
from wavefit._abi import CODES
from wavefit._arrays import float_dtype_name
from wavefit._format4bit import Format4bit, check_block_size, check_code
from wavefit._packed import PackedWeight
from wavefit._packed_format import PackedFormat
from wavefit._torch_arrays import TORCH
from wavefit._tracing import untraced
from wavefit._weight4bit import Weight4bit
from wavefit.torch.ops import native
from wavefit.torch.ops.bias import bias_gradient, grouped_bias_gradient
from wavefit.torch.ops.dense import OPTIONS, experts_fake, grouped_gemm, linear_fake
from wavefit.torch.ops.eager import Linear, define_linear
from wavefit.torch.ops.registry import define, ops, require_on

quantize_4bit = untraced(_four_bit.quantize_4bit)
dequantize_4bit = untraced(_four_bit.dequantize_4bit)
_bound_gemm_4bit = untraced(_four_bit.gemm_4bit)

ARRAYS = ("packed", "absmax", "nested_absmax", "nested_code", "nested_offset")
_WEIGHT = (
    "Tensor packed, Tensor? absmax, Tensor? nested_absmax, Tensor? nested_code, "
    "Tensor? nested_offset, SymInt[] shape, str code, int block_size"
)
_ARGUMENTS = (*ARRAYS, "shape", "code", "block_size")
_saved_weight = attrgetter(*_ARGUMENTS)


def weight_arguments(q: Weight4bit) -> tuple[Any, ...]:
    """`q` as the eight arguments that the 4-bit operators take.

    A packed weight has only the first array, and its code says the rest of its format.
    """
    if not isinstance(q, Weight4bit):
        raise TypeError(f"q is a {type(q).__name__}, but must be a Weight4bit")
    form = q._format
    code = q._format.label if isinstance(q, PackedWeight) else form.code
    return (*[q._arrays.get(name) for name in ARRAYS], form.shape, code, form.block_size)


@functools.lru_cache(maxsize=256)
def _native_code(label: str) -> tuple[int, ...]:
    form = PackedFormat.from_label((), label, 0)
    return CODES[form.code], *form.details


@functools.lru_cache(maxsize=256)
def _format(shape: tuple[int, ...], code: str, block_size: int, nested: bool) -> Format4bit:
    return Format4bit(shape, "float32", check_code(code), check_block_size(block_size), nested)


def weight_of(*arguments: Any) -> Weight4bit:
    packed, absmax, *nested, shape, code, block_size = arguments
    TORCH.require(packed, "packed")
    if absmax is None:
        require_on(packed.device, packed, "packed", torch.uint8)
        return PackedWeight(PackedFormat.from_label(shape, code, block_size), packed.contiguous())
    is_nested = absmax.dtype is torch.uint8
    device = packed.device
    require_on(device, absmax, "absmax", None if is_nested else torch.float32)
    arrays = {"packed": packed.contiguous(), "absmax": absmax.contiguous()}
    for name, array in zip(ARRAYS[2:], nested, strict=True):
        if (array is not None) != is_nested:
            state = "missing" if is_nested else "given"
            raise ValueError(f"{name} is {state}, but goes with an absmax of uint8 and no other")
        if is_nested:
            require_on(device, array, name, torch.float32)
            arrays[name] = array.contiguous()
    return Weight4bit(_format(tuple(shape), code, block_size, is_nested), arrays)


def _quantize_fake(
    w: Tensor, code: str = "nf4", block_size: int = 64, nested: bool = True
) -> list[Tensor]:
    dtype = float_dtype_name(w.dtype, "w")
    form = Format4bit(tuple(w.shape), dtype, check_code(code), check_block_size(block_size), nested)
    arrays = form.allocate(lambda shape, kind: w.new_empty(shape, dtype=getattr(torch, kind)))
    return list(arrays.values())


def gemm_kernel(
    a: Tensor,
    packed: Tensor,
    absmax: Tensor | None,
    nested_absmax: Tensor | None,
    nested_code: Tensor | None,
    nested_offset: Tensor | None,
    shape: Sequence[int],
    code: str,
    block_size: int,
    bias: Tensor | None = None,
    transpose: bool = True,
    batch_invariant: bool = False,
) -> Tensor:
    arrays = packed, absmax, nested_absmax, nested_code, nested_offset
    options = transpose, batch_invariant
    if absmax is None:
        y = native.gemm_packed(a, packed, bias, *shape, block_size, *_native_code(code), *options)
    else:
        y = native.gemm_4bit(a, *arrays, bias, *shape, CODES.get(code), block_size, *options)
    if y is None:
        q = weight_of(*arrays, shape, code, block_size)
        y = _bound_gemm_4bit(a, q, bias, transpose=transpose, batch_invariant=batch_invariant)
    return y


def _grouped_kernel(a: Tensor, **rest: Any) -> Any:
    return grouped_gemm(a, weight_of(*[rest.pop(name) for name in _ARGUMENTS]), **rest)


def _gemm_gradient(call: Any, grad: Tensor) -> Tensor:
    return linear(grad, _saved_weight(call), None, (not call.transpose, False))


def _grouped_gradient(call: Any, grad: Tensor) -> Any:
    grad = grad.to(call.a.dtype)
    return ops.grouped_gemm_4bit(grad, *_saved_weight(call), call.offs, None, not call.transpose)


define(
    'quantize_4bit(Tensor w, str code="nf4", int block_size=64, bool nested=True) -> Tensor[]',
    lambda **arguments: list(quantize_4bit(**arguments)._arrays.values()),
    _quantize_fake,
)
define(
    f"dequantize_4bit({_WEIGHT}, ScalarType dtype) -> Tensor",
    lambda dtype, **weight: dequantize_4bit(weight_of(*weight.values()), dtype=dtype),
    lambda packed, shape, dtype, **_: packed.new_empty(shape, dtype=dtype),
)
linear: Linear = define_linear(
    f"gemm_4bit(Tensor a, {_WEIGHT}, Tensor? bias=None, bool transpose=True, "
    "bool batch_invariant=False) -> Tensor",
    gemm_kernel,
    linear_fake,
    {"a": _gemm_gradient, "bias": bias_gradient},
    autocast=("a",),
)
define(
    f"grouped_gemm_4bit(Tensor a, {_WEIGHT}, Tensor? offs=None, Tensor? bias=None, "
    f"bool transpose=True, {OPTIONS}) -> Tensor",
    _grouped_kernel,
    experts_fake,
    {"a": _grouped_gradient, "bias": grouped_bias_gradient},
    autocast=("a",),
)
