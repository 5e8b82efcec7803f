"""Stacks the experts' matrices and takes them apart, with no rounding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from wavefit._eight_bit import BLOCK
from wavefit._packed_format import Parts
from wavefit._plain_weight import PlainWeight
from wavefit.formats.base import Shape, Weight
from wavefit.formats.scales import scaling_of


def stack(weights: Mapping[str, Weight], shape: Shape) -> Weight:
    """Joins matrices of one format into experts of `shape`, or else into a stack of their own."""
    matrices = list(weights.values())
    if isinstance(matrices[0].quantized, PlainWeight):
        return Weight(_stack_plain([weight.quantized for weight in matrices], shape))
    codes = torch.stack([weight.quantized.view(torch.uint8) for weight in matrices])
    codes = codes.view(matrices[0].quantized.dtype)
    scales = torch.stack([weight.scale for weight in matrices])
    if scaling_of(matrices[0].scale, codes.shape[1:]) == "block":
        blocks_join = codes.shape[1] % BLOCK == 0
        return _as_experts(codes, scales, shape) if blocks_join else Weight(codes, scales)
    # As a scale for each row, gate and up each keep their own.
    rows = scales.view(len(codes), -1, 1).expand(*codes.shape[:2], 1).contiguous()
    return _as_experts(codes, rows, shape)


def _as_experts(codes: Tensor, scales: Tensor, shape: Shape) -> Weight:
    return Weight(codes.view(shape), scales.view(shape[0], -1, scales.shape[-1]))


def _stack_plain(matrices: Sequence[PlainWeight], shape: Shape) -> PlainWeight:
    first = matrices[0]
    form, (_, scales, *_) = first.form, first.parts
    columns = torch.arange(shape[-1], dtype=torch.int32)
    defaults: Any = Parts(None, None, torch.full(scales.shape, form.middle).byte(), None, columns)

    def stacked(field: int) -> Tensor | None:
        arrays = [each.parts[field] for each in matrices]
        if all(x is None for x in arrays):
            return None
        return torch.stack([defaults[field] if x is None else x for x in arrays])

    *by_rows, order = map(stacked, range(len(defaults)))
    if order is not None:
        orders = order.view(shape[0], -1, shape[-1])
        if (orders == orders[:, :1]).all():
            order = orders[:, 0]
        else:
            shape = (len(matrices), *first.shape)
    codes, scales, zeros, global_scale = (
        x if x is None else x.view(*shape[:2], *x.shape[2:]) for x in by_rows
    )
    form = replace(form, shape=shape, has_zeros=zeros is not None, has_order=order is not None)
    return PlainWeight(form, Parts(codes, scales, zeros, global_scale, order), first.nibbles)


def unstack(weight: Weight, count: int) -> list[Weight]:
    """Views of `count` matrices, whose rows follow one another in the experts."""
    q, scale, _ = weight

    def split(x: Tensor) -> Tensor:
        return x.reshape(count, -1, *x.shape[2:])

    if not isinstance(q, PlainWeight):
        return [Weight(*pair) for pair in zip(split(q), split(scale), strict=True)]
    *by_rows, order = q.parts
    arrays = [x if x is None else split(x) for x in by_rows]
    arrays.append(order if order is None else order.repeat_interleave(count // len(order), 0))
    form = replace(q.form, shape=(q.shape[0] * q.shape[1] // count, q.shape[2]))
    matrices = (Parts(*(x if x is None else x[i] for x in arrays)) for i in range(count))
    return [Weight(PlainWeight(form, parts, q.nibbles)) for parts in matrices]
