"""The two GEMMs of a decoding step, in as few Python steps as they can take.

A model repeats a few shapes, so all but the addresses of a contiguous input's call is worked out
once. The library still checks every call.
"""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from wavefit import _abi
from wavefit._arrays import Placement, dtype_code
from wavefit._eight_bit import scales_shape
from wavefit._operands import MISMATCH, linear_shape, run_with_workspace
from wavefit._preshuffled import PreshuffledWeight
from wavefit._torch_arrays import TORCH, needs_operator
from wavefit.torch.ops.scales import input_dtype

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_ALIGNMENT = 16
_MAX_ELEMENTS = 1 << 24  # past which the general path's time is lost in the kernel's
_address = struct.Struct("=Q").pack
_dispatch_modes = torch._C._len_torch_dispatch_stack
_autocasts = torch._C._is_any_autocast_enabled
_jit_trace = torch._C._get_tracing_state


class _Matmul(NamedTuple):
    placement: Placement
    result_shape: tuple[int, ...]
    a: bytes
    result: bytes


class _Quantization(NamedTuple):
    """The 8-bit input, and then its scales, share one allocation."""

    a8: bytes
    scales: bytes
    scales_offset: int
    total_bytes: int


def unobserved(*operands: Any) -> bool:
    """Whether no compiler, mode, subclass, autocast or autograd needs to see a call."""
    if is_compiling() or type(operands[0]) is not Tensor or operands[0].is_meta:
        return False
    return not (_dispatch_modes() or _autocasts() or _jit_trace() or needs_operator(operands))


def gemm_4bit(
    a: Tensor,
    weight: bytes,
    stored: tuple[int, ...],
    bias: Any,
    flags: tuple[bool, bool, int] = (False, False, 0),
) -> Tensor | None:
    """For a `weight` that is already described. None leaves the call to the general path."""
    matmul, address = _matmul(a.shape, a.dtype, a.device, stored, not flags[0]), a.data_ptr()
    if matmul is None or address % _ALIGNMENT or a.is_neg() or not a.is_contiguous():
        return None
    if bias is not None and not _is_ready(bias):
        return None
    placement, shape, described_a, described_y = matmul
    y = a.new_empty(*shape)
    operands = (
        _address(address) + described_a,
        weight,
        None if bias is None else TORCH.describe(bias, "bias"),
        _address(y.data_ptr()) + described_y,
    )
    kind = described_a, described_y
    run_with_workspace("gemm_4bit", operands, TORCH, placement, flags, None, kind)
    return y


def gemm_8bit(
    a: Tensor, weight: PreshuffledWeight, scale: Any, bias: Any, scaling: str, flags: Sequence[bool]
) -> Tensor | None:
    """Quantises `a` and multiplies. None leaves the call to the general path."""
    shape = a.shape
    matmul = _matmul(shape, a.dtype, a.device, weight.shape, True)
    if matmul is None or not (_is_ready(a) and _is_ready(scale)):
        return None
    if bias is not None and not _is_ready(bias):
        return None
    placement = matmul.placement
    layout = _quantization(shape, weight._dtype, placement.id, scaling)
    scratch = a.new_empty(layout.total_bytes, dtype=torch.uint8)
    a8 = _address(scratch.data_ptr()) + layout.a8
    scales = _address(scratch.data_ptr() + layout.scales_offset) + layout.scales
    inputs = _address(a.data_ptr()) + matmul.a, _abi.SCALINGS[scaling], a8, scales
    run_with_workspace(
        "quantize_8bit", inputs, TORCH, placement, (), None, (matmul.a, layout.scales)
    )

    y = a.new_empty(*matmul.result_shape)
    operands = (
        a8,
        weight._describe(),
        scales,
        TORCH.describe(scale, "scale_b"),
        None if bias is None else TORCH.describe(bias, "bias"),
        _address(y.data_ptr()) + matmul.result,
    )
    run_with_workspace(
        "scaled_gemm", operands, TORCH, placement, flags, None, (layout.a8, matmul.result)
    )
    return y


def _is_ready(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.is_contiguous()
        and not (x.data_ptr() % _ALIGNMENT or x.is_neg())
    )


@functools.lru_cache(maxsize=1024)
def _matmul(
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    stored: tuple[int, ...],
    transpose: bool,
) -> _Matmul | None:
    result = linear_shape(shape, stored, transpose)
    if result is MISMATCH or dtype not in _FLOATS or len(shape) > _abi.MAX_RANK:
        return None
    if max(math.prod(shape), math.prod(result)) > _MAX_ELEMENTS:
        return None
    placement = TORCH.placement(torch.empty(0, device=device), "a")
    described = (_described(sizes, dtype, placement.id) for sizes in (shape, result))
    return _Matmul(placement, result, *described)


@functools.lru_cache(maxsize=1024)
def _quantization(
    shape: torch.Size, weight_dtype: str, device: _abi.DeviceId, scaling: str
) -> _Quantization:
    scales = scales_shape(shape, scaling)
    offset = -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
    return _Quantization(
        _described(shape, input_dtype(getattr(torch, weight_dtype)), device),
        _described(scales, torch.float32, device),
        offset,
        offset + 4 * math.prod(scales),
    )


def _described(shape: Sequence[int], dtype: torch.dtype, device: _abi.DeviceId) -> bytes:
    """A contiguous wavefit_tensor, less its address."""
    strides = [math.prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape))]
    return _abi.tensor(0, dtype_code(dtype, "a"), device, shape, strides)[_abi.ADDRESS_BYTES :]
