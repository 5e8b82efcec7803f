"""The scales of 8-bit weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from wavefit._eight_bit import BLOCK, scales_shape


def scaling_of(scale: Tensor, shape: Sequence[int], name: str = "scale") -> str:
    """ "tensor" (or one for each group), "row" or "block", for a weight of `shape`."""
    given, groups = tuple(scale.shape), tuple(shape[:-2])
    if scale.numel() == 1 or given in (groups, (*groups, 1, 1)):
        return "tensor"
    rows, blocks = scales_shape(shape, "row"), scales_shape(shape, "128x128")
    if given in (rows, rows[:-1]):
        return "row"
    if given == blocks:
        return "block"
    raise ValueError(
        f"{name} has shape {list(given)}, but for a weight of {list(shape)} it must have one "
        f"element, or shape {list(rows)} or {list(blocks)}"
    )


def dequantized(w8: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Every 8-bit value is exact in `dtype`, so scaling in place rounds only once."""
    w8 = w8.detach() if w8.requires_grad else w8
    scale = scale.detach() if scale.requires_grad else scale
    w = w8.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if scale.shape == (*w.shape[:-1], 1):  # a layer's usual scales, which need no view
        return w.mul_(scale)
    scaling = scaling_of(scale, w.shape)
    if scaling == "tensor":
        return w.mul_(scale.reshape(scale.numel(), *[1] * (w.ndim - 1)))
    if scaling == "row":
        return w.mul_(scale.reshape(*w.shape[:-1], 1))
    n, k = w.shape[-2:]
    scale = scale.repeat_interleave(BLOCK, -2)[..., :n, :]
    whole = k // BLOCK
    w[..., : whole * BLOCK].unflatten(-1, (whole, BLOCK)).mul_(scale[..., :whole, None])
    if k % BLOCK:
        w[..., whole * BLOCK :].mul_(scale[..., whole:])
    return w


def check_stored_scale(scale: Tensor, shape: Sequence[int], key: str) -> None:
    """A matrix of one scale is what is left of a longer one, unless the weight is that small."""
    fitting = [scales_shape(shape, scaling) for scaling in ("row", "128x128")]
    if scale.ndim >= 2 and math.prod(scale.shape) == 1 and scale.shape not in fitting:
        raise ValueError(
            f"{key!r} has shape {list(scale.shape)}, but for a weight of {list(shape)} it must be "
            f"a scalar, or have shape {list(fitting[0])} or {list(fitting[1])}"
        )
