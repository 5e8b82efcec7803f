"""Joins and stacks quantised matrices, and takes stacks apart, with no rounding."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from wavefit._eight_bit import BLOCK
from wavefit._packed_format import Parts
from wavefit._plain_weight import PlainWeight
from wavefit._weight4bit import Weight4bit
from wavefit.formats.base import Shape, Weight
from wavefit.formats.bitsandbytes import end_to_end, plain_scales
from wavefit.formats.scales import scaling_of


def can_join(first: Weight, second: Weight) -> bool:
    """Whether one matrix can have the rows of `first` and then those of `second`."""
    a, b = first.quantized, second.quantized
    if _kind(first) != _kind(second) or not _equal(first.activation_scale, second.activation_scale):
        return False
    if isinstance(a, PlainWeight):
        return a.form.has_zeros == b.form.has_zeros and _equal(a.parts.order, b.parts.order)
    return _ends_with_whole_blocks(first)


def join(matrices: Sequence[Weight]) -> Weight:
    """Of matrices that each `can_join` the next."""
    first, parts = matrices[0], [weight.quantized for weight in matrices]
    if len(matrices) == 1:
        return first
    q, shape = parts[0], (sum(part.shape[0] for part in parts), parts[0].shape[1])
    if isinstance(q, Weight4bit):
        return Weight(end_to_end(parts, shape))
    if isinstance(q, PlainWeight):
        *by_rows, orders = zip(*(part.parts for part in parts), strict=True)
        arrays: list[Any] = [None if x[0] is None else torch.cat(x) for x in by_rows]
        form = replace(q.form, shape=shape)
        return Weight(PlainWeight(form, Parts._make([*arrays, orders[0]]), q.nibbles))
    scales = [
        each.scale if _has_blocks(each) else each.scale.reshape(-1, 1).expand(len(part), 1)
        for each, part in zip(matrices, parts, strict=True)
    ]
    codes = torch.cat([part.view(torch.uint8) for part in parts]).view(q.dtype)
    return Weight(codes, torch.cat(scales), first.activation_scale)


def can_stack(matrices: Sequence[Weight]) -> bool:
    """Whether `stack` takes them."""
    first = matrices[0]
    kinds = {(_kind(x), x.quantized.shape, getattr(x.scale, "shape", None)) for x in matrices}
    is_flat = isinstance(first.quantized, Weight4bit)
    return len(kinds) == 1 and (not is_flat or _ends_with_whole_blocks(first))


def _kind(weight: Weight) -> Hashable:
    q = weight.quantized
    if isinstance(q, PlainWeight):
        return q.form.code, q.form.block_size, q.form.scale_dtype, q.nibbles
    if isinstance(q, Weight4bit):
        return q.code, q.block_size
    return q.dtype, weight.scale is None, _has_blocks(weight)


def _has_blocks(weight: Weight) -> bool:
    return weight.scale is not None and scaling_of(weight.scale, weight.quantized.shape) == "block"


def _ends_with_whole_blocks(weight: Weight) -> bool:
    q = weight.quantized
    if isinstance(q, Weight4bit):
        return math.prod(q.shape) % q.block_size == 0
    return weight.scale is not None and not (_has_blocks(weight) and len(q) % BLOCK)


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def stack(weights: Mapping[Any, Weight], shape: Shape) -> Weight:
    """Joins matrices of one format into experts of `shape`, or else into a stack of their own."""
    matrices = list(weights.values())
    if isinstance(matrices[0].quantized, Weight4bit):
        return Weight(end_to_end([weight.quantized for weight in matrices], shape))
    if isinstance(matrices[0].quantized, PlainWeight):
        return Weight(_stack_plain([weight.quantized for weight in matrices], shape))
    codes = torch.stack([weight.quantized.view(torch.uint8) for weight in matrices])
    codes = codes.view(matrices[0].quantized.dtype)
    scales = torch.stack([weight.scale for weight in matrices])
    if _has_blocks(matrices[0]):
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

    shape = q.shape[0] * q.shape[1] // count, q.shape[2]
    if isinstance(q, Weight4bit):
        if math.prod(shape) % q.block_size:
            raise ValueError(f"its matrices of {list(shape)} share blocks of {q.block_size}")
        flat = replace(q._format, shape=shape, nested=False)
        pairs = zip(q.packed.view(count, -1, 1), plain_scales(q).view(count, -1), strict=True)
        return [Weight(Weight4bit(flat, {"packed": x, "absmax": y})) for x, y in pairs]
    if not isinstance(q, PlainWeight):
        scale = scale.expand(count, 1, 1) if scale.numel() == 1 else scale
        return [Weight(*pair) for pair in zip(split(q), split(scale), strict=True)]
    *by_rows, order = q.parts
    arrays = [x if x is None else split(x) for x in by_rows]
    arrays.append(order if order is None else order.repeat_interleave(count // len(order), 0))
    form = replace(q.form, shape=shape)
    matrices = (Parts(*(x if x is None else x[i] for x in arrays)) for i in range(count))
    return [Weight(PlainWeight(form, parts, q.nibbles)) for parts in matrices]
