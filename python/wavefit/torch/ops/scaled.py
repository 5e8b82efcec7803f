"""The GEMMs with 8-bit or preshuffled weights as operators.

A weight is [N, K] or [G, N, K], or preshuffled bytes with their `shape` and `dtype`. An input that
is wider than its 8-bit weight is quantised first, and gets the gradient that it would have had
without that rounding.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wavefit import _scaled, _simulation
from wavefit._arrays import float_dtype_name
from wavefit._checks import check_elements
from wavefit._eight_bit import BLOCK, target_name
from wavefit._gemm import experts_shape, grouped_shape
from wavefit._operands import Call, linear_shape
from wavefit._preshuffled import PreshuffledWeight
from wavefit._torch_arrays import DTYPE_CODES, TORCH
from wavefit._tracing import untraced
from wavefit.formats.scales import dequantized, scaling_of
from wavefit.torch.ops import native
from wavefit.torch.ops.bias import bias_gradient, grouped_bias_gradient
from wavefit.torch.ops.dense import as_rows, experts_fake, gemm, grouped_gemm, linear_fake
from wavefit.torch.ops.eager import Linear, define_linear, unobserved
from wavefit.torch.ops.layouts import preshuffled, unshuffle
from wavefit.torch.ops.registry import define, ops
from wavefit.torch.ops.scales import multiplies_fnuz

_bound_scaled_gemm = untraced(_scaled.scaled_gemm)

_FLOATS = {torch.bfloat16, torch.float16, torch.float32}
_EIGHT_BIT = {dtype for dtype in DTYPE_CODES if dtype.itemsize == 1 and dtype.is_signed}

_WEIGHT = "Tensor weight, SymInt[]? shape, ScalarType? dtype"
_SCALES = "Tensor? scale_a, Tensor? scale_b"
_OPTIONS = "ScalarType? out_dtype=None, bool fast_accum=False, bool batch_invariant=False"


def weight_arguments(weight: Tensor | PreshuffledWeight) -> tuple[Any, ...]:
    """`weight` as the three arguments that the scaled operators take."""
    if isinstance(weight, PreshuffledWeight):
        return weight.data, weight.shape, getattr(torch, weight._dtype)
    return weight, None, None


def _gemm_kernel(
    a: Tensor,
    weight: Tensor,
    shape: Any,
    dtype: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    out_dtype: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    out_dtype = out_dtype or _result_dtype(a)
    quantizes = _quantizes(a, dtype or weight.dtype)
    if quantizes and (torch.version.hip or _simulation.select()) and multiplies_fnuz(a.device):
        b, scale_a, scale_b = for_target(a, _weight(weight, shape, dtype), scale_a, scale_b)
        weight, shape, dtype = weight_arguments(b)
    form = (0, 0, 0) if shape is dtype is None else (*(shape or ()), DTYPE_CODES.get(dtype))
    options = DTYPE_CODES.get(out_dtype), fast_accum, batch_invariant
    operator = native.gemm_8bit if quantizes else native.scaled_gemm
    y = operator(a, weight, scale_a, scale_b, bias, *form, *options)
    if y is None:
        b = _weight(weight, shape, dtype)
        rest = {
            "out_dtype": out_dtype,
            "fast_accum": fast_accum,
            "batch_invariant": batch_invariant,
        }
        y = (_gemm_8bit if quantizes else _bound_scaled_gemm)(a, b, scale_a, scale_b, bias, **rest)
    return y


def grouped_matmul(
    a: Tensor, weight: Any, scale_a: Any, scale_b: Any, out_dtype: Any = None, **options: Any
) -> Any:
    options["out_dtype"] = out_dtype or _result_dtype(a)
    if _quantizes(a, weight.dtype):
        return _gemm_8bit(a, *for_target(a, weight, scale_a, scale_b), grouped=True, **options)
    b = weight.mT if isinstance(weight, Tensor) else weight
    return grouped_gemm(a, b, scale_a=scale_a, scale_b=scale_b, **options)


def _gemm_8bit(
    a: Tensor,
    weight: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    *,
    out_dtype: Any,
    grouped: bool = False,
    offs: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Binds wavefit_gemm_8bit and wavefit_grouped_gemm_8bit."""
    call = Call(TORCH)
    float_dtype_name(a.dtype, "a")
    check_elements(a.shape, "a")
    described = _scaled.describe_weight(call, weight, "weight")
    offsets = [call.read_offsets(offs)] if grouped else []
    if grouped:
        shape = grouped_shape(a.shape, experts_shape(weight.shape, True), offs)
    else:
        shape = linear_shape(a.shape, weight.shape, True)
    y = call.result(a, shape, None, out_dtype, False)
    operands = (
        call.read_dense(a, "a"),
        described,
        None if scale_a is None else call.read_dense(scale_a, "scale_a"),
        call.read_optional(scale_b, "scale_b"),
        *offsets,
        call.read_optional(bias, "bias"),
    )
    flags = False, bool(batch_invariant), False, bool(fast_accum)
    call.run("grouped_gemm_8bit" if grouped else "gemm_8bit", a, operands, y, flags)
    return y


def _quantizes(a: Tensor, weight_dtype: torch.dtype) -> bool:
    return weight_dtype.itemsize == 1 != a.itemsize


def for_target(a: Tensor, weight: Any, scale_a: Any, scale_b: Any) -> tuple[Any, Any, Any]:
    """For gfx942, an e4m3fn weight as e4m3fnuz. A static scale of the input doubles to match."""
    if scale_b is None or weight.dtype is not torch.float8_e4m3fn or not multiplies_fnuz(a.device):
        return weight, scale_a, scale_b
    weight, scale_b = _scaled.to_fnuz(weight, scale_b)
    return weight, None if scale_a is None else 2 * scale_a, scale_b


def _result_dtype(a: Tensor) -> torch.dtype:
    return torch.bfloat16 if a.itemsize == 1 else a.dtype


def _weight(weight: Tensor, shape: Sequence[int] | None, dtype: torch.dtype | None) -> Any:
    if shape is None and dtype is None:
        return weight
    if shape is None or dtype is None:
        raise ValueError(f"shape is {shape} and dtype is {dtype}, but a weight has both or neither")
    return preshuffled(weight, shape, dtype)


def _dequantize_kernel(weight: Any, shape: Any, dtype: Any, scale: Tensor, out_dtype: Any) -> Any:
    if shape is not None and len(shape) == 2 and dtype in _EIGHT_BIT and out_dtype in _FLOATS:
        plain = native.unshuffle(weight, *shape, DTYPE_CODES[dtype])
        if plain is not None:
            return dequantized(plain, scale, out_dtype)
    weight = _weight(weight, shape, dtype)
    target_name(weight.dtype, takes_int8=True, subject="weight")
    float_dtype_name(out_dtype, "dtype")
    if len(weight.shape) not in (2, 3):
        raise ValueError(f"weight has shape {list(weight.shape)}, but must be [N, K] or [G, N, K]")
    return dequantized(weight if shape is None else unshuffle(weight), scale, out_dtype)


def _grouped_kernel(weight: Tensor, shape: Any, dtype: Any, **rest: Any) -> Any:
    return grouped_matmul(weight=_weight(weight, shape, dtype), **rest)


def _fake(
    fake: Callable[..., Any],
    a: Tensor,
    weight: Tensor,
    shape: Any,
    out_dtype: Any = None,
    **rest: Any,
) -> Any:
    shape = weight.shape if shape is None else shape
    return fake(a, shape, out_dtype=out_dtype or _result_dtype(a), **rest)


def _input_factors(call: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    """`grad` and the weight's values, in 16 bits."""
    if call.a.dtype.itemsize == 1:
        raise ValueError("a requires a gradient, but only one of 16 or 32 bits can have it")
    w = call.weight
    if (call.dtype or w.dtype).itemsize == 1:
        # In bfloat16, as scaled values may not fit float16. And in one operator, so that a compiler
        # has no plain copy to keep from the forward pass.
        decode = _dequantize_kernel if unobserved(grad, w, call.scale_b) else ops.dequantize_8bit
        narrow = grad if grad.dtype is torch.bfloat16 else grad.bfloat16()
        return narrow, decode(w, call.shape, call.dtype, call.scale_b, torch.bfloat16)
    grad = grad.to(call.a.dtype)
    return grad, w if call.shape is None else ops.unshuffle(w, call.shape, call.dtype)


def _scale_gradient(call: Any, grad: Tensor) -> Tensor:
    """Each scale multiplies a region of the codes."""
    ones = grad.new_ones(call.scale.shape, dtype=torch.float32)
    terms = grad * ops.dequantize_8bit(call.weight, call.shape, call.dtype, ones, torch.float32)
    scaling = scaling_of(ones, grad.shape)
    if scaling == "block":
        padded: Tensor = torch.nn.functional.pad(
            terms, (0, -grad.shape[-1] % BLOCK, 0, -grad.shape[-2] % BLOCK)
        )
        return torch.sum(padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK)), (-3, -1))
    sums: Tensor = terms.reshape(ones.numel(), -1).sum(1).view_as(ones)
    return sums


def _weight_factors(call: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    if call.weight.dtype.itemsize == 1:
        raise ValueError("weight requires a gradient, but only one of 16 bits can have it")
    return grad.to(call.a.dtype), call.a


def _weight_gradient(call: Any, grad: Tensor) -> Any:
    grad, a = _weight_factors(call, grad)
    return gemm(as_rows(grad).t(), as_rows(a))


def _grouped_weight_gradient(call: Any, grad: Tensor) -> Any:
    grad, a = _weight_factors(call, grad)
    return ops.grouped_gemm(grad.mT, a, call.offs)


define(
    f"dequantize_8bit({_WEIGHT}, Tensor scale, ScalarType out_dtype) -> Tensor",
    _dequantize_kernel,
    lambda weight, shape, out_dtype, **_: weight.new_empty(shape or weight.shape, dtype=out_dtype),
    {"scale": _scale_gradient},
)
linear: Linear = define_linear(
    f"scaled_gemm(Tensor a, {_WEIGHT}, {_SCALES}, Tensor? bias=None, {_OPTIONS}) -> Tensor",
    _gemm_kernel,
    partial(_fake, linear_fake),
    {
        "a": lambda call, grad: gemm(*_input_factors(call, grad), None, call.a.dtype),
        "weight": _weight_gradient,
        "bias": bias_gradient,
    },
    autocast=("a", "weight"),
)
define(
    f"grouped_scaled_gemm(Tensor a, {_WEIGHT}, {_SCALES}, Tensor? offs=None, Tensor? bias=None, "
    f"{_OPTIONS}) -> Tensor",
    _grouped_kernel,
    partial(_fake, experts_fake),
    {
        "a": lambda call, grad: ops.grouped_gemm(
            *_input_factors(call, grad), call.offs, None, call.a.dtype
        ),
        "weight": _grouped_weight_gradient,
        "bias": grouped_bias_gradient,
    },
    autocast=("a", "weight"),
)
