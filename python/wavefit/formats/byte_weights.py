"""FP8 and int8 weights of a byte each, as `weight` and `weight_scale` in several formats."""

import torch
from torch import Tensor

from wavefit._eight_bit import BLOCK, scales_shape
from wavefit._packed_format import Parts
from wavefit._plain_weight import PlainWeight
from wavefit.formats.base import Notes, Weight
from wavefit.formats.entries import EIGHT_BIT, FLOATS, Entries

_SIGN = 0x80  # flipping it turns two's complement into codes whose zero point is 128


def decode(entries: Entries, rounds_inputs: bool) -> Weight:
    """int8 is packed if its inputs are not rounded.

    Inputs whose static scale has a zero point get dynamic scales instead.
    """
    n, k = entries.shape("weight", 2)
    w8, blocks = entries.read("weight", EIGHT_BIT), scales_shape((n, k), "128x128")
    shapes = (), (1,), (n,), (n, 1), blocks, (blocks[0], 1, blocks[1], 1)
    scale = entries.read("weight_scale", FLOATS, *shapes)
    shape = () if scale.numel() == 1 else blocks if scale.ndim == 4 else (len(scale), -1)
    scale = scale.reshape(shape)
    if entries.is_set("weight_zero_point"):
        raise entries.error("weight_zero_point", "is not zero, but the weight must be symmetric")
    if w8.dtype is torch.int8 and not rounds_inputs:
        return Weight(_as_codes(w8, scale))
    static = entries.has("input_scale") and not entries.is_set("input_zero_point")
    return Weight(w8, scale.float(), entries.scalar("input_scale") if static else None)


def encode(weight: Weight, notes: Notes) -> dict[str, Tensor]:
    w8, scale, static = weight
    if isinstance(w8, PlainWeight):
        w8, scale = _as_bytes(w8, notes)
    entries = {"weight": w8, "weight_scale": scale}
    if static is not None:
        entries["input_scale"] = static
    if zeros := notes.get("weight_zero_point"):
        entries["weight_zero_point"] = torch.zeros(zeros.shape, dtype=zeros.dtype)
    return entries


def is_fp4(weight: Weight) -> bool:
    return isinstance(weight.quantized, PlainWeight) and weight.quantized.form.bits == 4


def _as_codes(w8: Tensor, scale: Tensor) -> PlainWeight:
    """Each row gets a copy of the scales that it shares with others."""
    (n, k), scale = w8.shape, torch.atleast_2d(scale)
    rows = scale.expand(n, -1) if len(scale) in (1, n) else scale.repeat_interleave(BLOCK, 0)[:n]
    parts = Parts(w8.view(torch.uint8) ^ _SIGN, rows.contiguous())
    return PlainWeight.of(parts, "int8", k if rows.shape[1] == 1 else BLOCK)


def _as_bytes(plain: PlainWeight, notes: Notes) -> tuple[Tensor, Tensor]:
    codes, rows, *_ = plain.parts
    shape = notes["weight_scale"].shape if notes else rows.shape
    count = shape[0] if shape else 1
    sharing = 1 if count == len(rows) else len(rows) if count == 1 else BLOCK
    scale = rows[::sharing]
    if not torch.equal(scale.repeat_interleave(sharing, 0)[: len(rows)], rows):
        raise ValueError("its rows no longer share their scales")
    return (codes ^ _SIGN).view(torch.int8), scale
