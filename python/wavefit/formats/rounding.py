"""Rounds a dense weight to the nearest values of int4, int8, MXFP4 or NVFP4."""

import math

import torch
from torch import Tensor

from wavefit._arrays import float_dtype_name
from wavefit._checks import one_of
from wavefit._packed_format import (
    FP4_GROUPS,
    FP4_SCALES,
    GROUP_MULTIPLE,
    PACKED_CODES,
    USUAL_GROUP,
    PackedFormat,
    Parts,
)
from wavefit._plain_weight import PlainWeight
from wavefit._torch_arrays import TORCH

_E2M1_MAX, _E4M3_MAX = 6, 448
# Rows are rounded a run at a time, so that the copies in fp32 stay smaller than the weight.
_RUNS, _LEAST_RUN = 64, 1 << 16

Rounded = tuple[Tensor, Tensor, Tensor | None]
"""Codes of [rows, groups, group size], then scales and zero points of [rows, groups, 1]."""


def check_group_size(size: int | None) -> int | None:
    if size is None or (type(size) is int and (size == -1 or size % GROUP_MULTIPLE == 0 < size)):
        return size
    raise ValueError(
        f"group_size is {size!r}, but must be a multiple of {GROUP_MULTIPLE}, or -1 for whole rows"
    )


def default_group(k: int) -> int:
    """The largest of 128, 64 and 32 that divides `k`, or else 128."""
    return USUAL_GROUP if k % GROUP_MULTIPLE else math.gcd(k, USUAL_GROUP)


def format_for(dense: Tensor, code: str, group_size: int | None) -> PackedFormat:
    k, dtype = dense.shape[-1], float_dtype_name(dense.dtype, "the weight")
    if one_of(PACKED_CODES, code, "code") in FP4_GROUPS:
        group_size = FP4_GROUPS[code]
    elif group_size is None:
        group_size = default_group(k)
    elif group_size == -1:
        group_size = max(k, 1)
    return PackedFormat(tuple(dense.shape), code, group_size, FP4_SCALES.get(code, dtype))


def rounded(dense: Tensor, form: PackedFormat, order: Tensor | None = None) -> PlainWeight:
    """`dense` is [N, K] or [E, N, K]. Each matrix of NVFP4 gets one global scale."""
    TORCH.placement(dense, "the weight")
    nibbles, (n, k) = form.bits == 4, form.shape[-2:]
    arrays = {
        name: dense.new_zeros(shape, dtype=getattr(torch, dtype))
        for name, (shape, dtype) in form.arrays(nibbles).items()
    }
    if order is not None:
        arrays["order"].copy_(order)
    step = max(max(dense.numel() // _RUNS, _LEAST_RUN) // max(k, 1), 1)
    for index in [] if 0 in form.shape else range(len(dense)) if dense.ndim == 3 else [...]:
        matrix, out = dense.detach()[index], {name: x[index] for name, x in arrays.items()}
        largest = largest_finite(matrix, "the weight", form.code)
        if form.code == "nvfp4":
            out["global_scale"][...] = _global_scale(largest)
        for first in range(0, n, step):
            _round_rows(matrix, slice(first, first + step), form, out)
    return PlainWeight(form, Parts(**arrays), nibbles)


def largest_finite(dense: Tensor, name: str, code: str) -> Tensor:
    """Its largest magnitude. One bad scale would spoil the whole matrix's products."""
    largest = torch.maximum(dense.detach().amax(), -dense.detach().amin()).float()
    if not largest.isfinite():
        raise ValueError(f"{name} holds {largest.item()}, which {code} cannot")
    return largest


def _round_rows(matrix: Tensor, rows: slice, form: PackedFormat, out: dict[str, Tensor]) -> None:
    k, order = form.shape[-1], out.get("order")
    size = min(form.block_size, k)
    values = matrix[rows] if order is None else matrix[rows].index_select(1, order)
    groups = torch.nn.functional.pad(values.float(), (0, -k % size)).unflatten(1, (-1, size))
    if form.code == "mxfp4":
        codes, scales, zeros = _mxfp4(groups)
    elif form.code == "nvfp4":
        codes, scales, zeros = _nvfp4(groups, out["global_scale"][0])
    else:
        codes, scales, zeros = _integers(groups, form)
    codes = codes.flatten(1)[:, :k].to(torch.uint8)
    if order is not None:
        codes = codes.index_select(1, order.argsort())
    if form.bits == 4:
        codes = torch.nn.functional.pad(codes, (0, k % 2))
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    out["codes"][rows], out["scales"][rows] = codes, scales[..., 0]
    if zeros is not None:
        out["zeros"][rows] = zeros[..., 0]


def _largest(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True)


def _divided(values: Tensor, scales: Tensor) -> Tensor:
    return values / scales.where(scales != 0, math.inf)


def _integers(groups: Tensor, form: PackedFormat) -> Rounded:
    """Without zero points, the extreme takes the one code that has no opposite.

    So a scale may be negative. No code is wasted, and rounding the result again changes nothing.
    """
    top, dtype = 2**form.bits - 1, getattr(torch, form.scale_dtype)
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    steps = (
        high / top - low / top if form.has_zeros else low.where(-low >= high, high) / -form.middle
    )
    scales = steps.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    zeros = _divided(-low, scales.float()).round_().clamp_(0, top) if form.has_zeros else None
    codes = _divided(groups, scales.float()).round_().add_(form.middle if zeros is None else zeros)
    return codes.clamp_(0, top), scales, zeros


def _e2m1(values: Tensor) -> Tensor:
    """Its steps are 0.5 up to 2, 1 up to 4, and then 2. Ties go to the even code."""
    sizes = values.abs()
    steps = torch.minimum(torch.minimum(2 * sizes, sizes + 2), sizes / 2 + 4)
    return steps.round_().clamp_(max=7).add_(values < 0, alpha=8)


def _mxfp4(groups: Tensor) -> Rounded:
    fraction, exponent = torch.frexp(_largest(groups))
    # The largest becomes 3.5 to 7, so it is never clipped by more than it would be rounded.
    exponent = (exponent - 3 + (fraction >= 7 / 8)).clamp(-126, 127)
    return _e2m1(groups * torch.exp2(-exponent.float())), (exponent + 127).to(torch.uint8), None


def _global_scale(largest: Tensor) -> Tensor:
    """As a reciprocal, which stays the same when compressed-tensors stores its reciprocal."""
    return (_E2M1_MAX * _E4M3_MAX / largest.clamp(min=2.0**-100)).reciprocal()


def _nvfp4(groups: Tensor, global_scale: Tensor) -> Rounded:
    scales = (_largest(groups) / (_E2M1_MAX * global_scale)).clamp(max=_E4M3_MAX)
    scales = scales.to(torch.float8_e4m3fn)
    return _e2m1(_divided(groups, scales.float() * global_scale)), scales, None
