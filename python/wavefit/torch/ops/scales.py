"""Quantises the inputs of 8-bit weights."""

import torch
from torch import Tensor

from wavefit._devices import native_fp8
from wavefit.torch.ops.layouts import quantize_8bit

# Inputs want the precision of e4m3, whichever type of its family the weight has.
_INPUT_DTYPES = {
    torch.float8_e5m2: torch.float8_e4m3fn,
    torch.float8_e5m2fnuz: torch.float8_e4m3fnuz,
}


def multiplies_fnuz(device: torch.device) -> bool:
    """Whether the kernels that run on `device` now are those of gfx942."""
    if device.type != "cuda":
        return native_fp8(None).endswith("fnuz")
    return bool(torch.version.hip) and native_fp8(device.index).endswith("fnuz")


# As torch.compiler.assume_constant_result does, which would import the whole compiler.
multiplies_fnuz._dynamo_marked_constant = True  # type: ignore[attr-defined]


def input_dtype(weight_dtype: torch.dtype) -> torch.dtype:
    return _INPUT_DTYPES.get(weight_dtype, weight_dtype)


def input_scaling(scale_b: Tensor | None, weight_rank: int) -> str:
    """By blocks if the weight's scales change along K, and otherwise by rows."""
    if scale_b is None:
        raise ValueError("scale_b is missing, but an 8-bit weight needs scales")
    return "1x128" if scale_b.ndim == weight_rank and scale_b.shape[-1] > 1 else "row"


def quantized_input(
    a: Tensor, scale: Tensor | None, weight_dtype: torch.dtype, scaling: str
) -> tuple[Tensor, Tensor]:
    """`a` in 8 bits under a static `scale`, or else under its own by `scaling`."""
    dtype = input_dtype(weight_dtype)
    if scale is None:
        return quantize_8bit(a, dtype, scaling=scaling)
    rows = (*a.shape[:-1], 1)
    if scale.numel() != 1 and scale.shape not in (rows, rows[:-1]):
        raise ValueError(
            f"scale_a has shape {list(scale.shape)}, but for an a that is still to quantise it "
            f"must have one element, or shape {list(rows)}"
        )
    a, scale = a.detach(), scale.detach().reshape((1,) if scale.numel() == 1 else rows)
    scaled = a / scale  # whose axis makes this float32
    # Large values saturate, but a row that is not finite must stay so, and only its scale can.
    scale = scale.where(a.isfinite().all(-1, keepdim=True), torch.nan)
    if dtype is torch.int8:
        return scaled.round_().nan_to_num_(0).clamp_(-127, 127).to(dtype), scale
    largest = torch.finfo(dtype).max
    return scaled.clamp_(-largest, largest).to(dtype), scale
