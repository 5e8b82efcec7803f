"""Cuts quantised weights into parts that hold exactly the values that they had in the whole."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wavefit._eight_bit import BLOCK
from wavefit._format4bit import BLOCK_SIZES, NESTED_BLOCKS
from wavefit._packed import PackedWeight
from wavefit._packed_format import FP4_GROUPS, GROUP_MULTIPLE, Parts
from wavefit._plain_weight import PlainWeight
from wavefit._preshuffled import PreshuffledWeight, preshuffle, unshuffle
from wavefit._weight4bit import Weight4bit
from wavefit.formats import words
from wavefit.formats.base import Weight
from wavefit.formats.bitsandbytes import plain_scales
from wavefit.formats.scales import scaling_of


class Part(NamedTuple):
    """One of the runs into which an axis is cut. Every process checks all cuts, and so agrees."""

    axis: int
    sizes: tuple[int, ...]
    rank: int

    @property
    def cuts(self) -> list[int]:
        return list(itertools.accumulate(self.sizes[:-1]))

    @property
    def start(self) -> int:
        return sum(self.sizes[: self.rank])

    @property
    def size(self) -> int:
        return self.sizes[self.rank]

    def of(self, x: Tensor) -> Tensor:
        """A copy, so that the whole can be freed."""
        part = x.detach().narrow(self.axis, self.start, self.size)
        return part.clone(memory_format=torch.contiguous_format)

    def of_parameter(self, x: Tensor) -> nn.Parameter:
        return nn.Parameter(self.of(x), x.requires_grad)


def shard_4bit(q: Weight4bit, part: Part) -> Weight4bit:
    """Where a cut crosses blocks they become smaller, and where it crosses groups, unnested."""
    shape = q.shape
    # The part is `start:end` of each run of the flattened weight.
    runs, step = math.prod(shape[: part.axis]), math.prod(shape[part.axis + 1 :])
    if len(part.sizes) == 1:
        runs, step = 1, runs * step
    length, start, end = shape[part.axis] * step, part.start * step, (part.start + part.size) * step
    smallest = BLOCK_SIZES[0]
    if runs > 1 and length % smallest:
        raise ValueError(
            f"the 4-bit weight has shape {list(shape)}, but its rows can be cut only if their "
            f"length is a multiple of {smallest}"
        )
    _require_multiples(part, smallest // math.gcd(smallest, step), "the 4-bit weight's blocks")
    common = math.gcd(start, end, length) if runs > 1 else start  # a lone run may end anywhere
    block_size = math.gcd(q.block_size, common)

    def taken(array: Tensor, elements: int) -> Tensor:
        """From an array with one entry for so many elements."""
        return array.view(runs, -1)[:, start // elements : -(-end // elements)].flatten().clone()

    arrays = {"packed": taken(q.packed.reshape(-1).view(torch.uint8), 2)[:, None]}
    nested = q.nested and common % (q.block_size * NESTED_BLOCKS) == 0
    if nested:
        arrays["absmax"] = taken(q._arrays["absmax"], block_size)
        arrays["nested_absmax"] = taken(q._arrays["nested_absmax"], block_size * NESTED_BLOCKS)
        arrays |= {name: q._arrays[name].clone() for name in ("nested_code", "nested_offset")}
    else:
        scales = plain_scales(q).repeat_interleave(q.block_size // block_size)
        arrays["absmax"] = taken(scales[: -(-math.prod(shape) // block_size)], block_size)
    sizes = (*shape[: part.axis], part.size, *shape[part.axis + 1 :])
    form = dataclasses.replace(q._format, shape=sizes, block_size=block_size, nested=nested)
    return Weight4bit(form, arrays)


def shard_packed(q: PackedWeight, part: Part) -> PackedWeight:
    if part.axis == len(q.shape) - 1 and q._format.groups > 1 and not q._format.has_order:
        _require_multiples(part, q.block_size, "the weight's groups")
    return q.shard(part.axis, part.start, part.size)


def _require_multiples(part: Part, multiple: int, subject: str) -> None:
    if any(cut % multiple for cut in part.cuts):
        raise ValueError(
            f"parts of {list(part.sizes)} would cut {subject}; pass multiple={multiple}"
        )


def shard_8bit(
    weight: PreshuffledWeight, scale: Tensor, part: Part
) -> tuple[PreshuffledWeight, Tensor]:
    scale = _shard_scale(scale, weight.shape, part)
    return preshuffle(unshuffle(weight).narrow(part.axis, part.start, part.size)), scale


def _shard_scale(scale: Tensor, shape: Sequence[int], part: Part) -> Tensor:
    scaling, matrix_axis = scaling_of(scale, shape), part.axis - len(shape) + 2
    if scaling == "block" and matrix_axis >= 0:
        _require_multiples(part, BLOCK, f"the {BLOCK}x{BLOCK} blocks of the weight's scales")
        return part._replace(sizes=tuple(-(-size // BLOCK) for size in part.sizes)).of(scale)
    if scale.numel() > 1 and (matrix_axis < 0 or (scaling == "row" and matrix_axis == 0)):
        return part.of(scale)
    return scale.clone()


def cut_multiple(weight: Weight, axis: int) -> int:
    """A matrix, as a format reads it, can be cut along `axis` at the multiples of this."""
    q, scale, _ = weight
    if isinstance(q, Weight4bit):
        smallest, k = BLOCK_SIZES[0], q.shape[1]
        return smallest // math.gcd(smallest, k) if axis == 0 else k if k % smallest else smallest
    if not isinstance(q, PlainWeight):
        return BLOCK if scaling_of(scale, q.shape) == "block" else 1
    if axis == 0:
        return 1
    return FP4_GROUPS.get(q.form.code) or (GROUP_MULTIPLE if q.form.groups > 1 else 2)


def cut(weight: Weight, axis: int, indices: range) -> Weight:
    """Some rows or columns of such a matrix, which start and end where it can be cut.

    With act-order, the columns are counted in that order, and the result has them in it.
    """
    q, scale, static = weight
    if len(indices) == q.shape[axis]:
        return weight
    if isinstance(q, PlainWeight):
        rows = slice(indices.start, indices.stop)
        return Weight(_columns(q, indices) if axis else take_rows(q, rows))
    rest = q.shape[axis] - indices.stop
    part = Part(axis, (indices.start, len(indices), *([rest] if rest else [])), 1)
    if isinstance(q, Weight4bit):
        return Weight(shard_4bit(q, part))
    return Weight(part.of(q), _shard_scale(scale, q.shape, part), static)


def take_rows(plain: PlainWeight, rows: slice | Tensor) -> PlainWeight:
    *by_rows, order = plain.parts
    parts = Parts._make([*(x if x is None else x[rows].clone() for x in by_rows), order])
    form = dataclasses.replace(plain.form, shape=(len(parts.codes), plain.shape[1]))
    return PlainWeight(form, parts, plain.nibbles)


def _columns(plain: PlainWeight, columns: range) -> PlainWeight:
    """Where a cut crosses groups they become smaller, and repeat their scales."""
    form, (codes, scales, zeros, global_scale, order) = plain.form, plain.parts
    start, stop, bits = columns.start, columns.stop, 4 if plain.nibbles else 8
    if order is None:
        codes = codes[:, start * bits // 8 : -(-stop * bits // 8)].clone()
    else:
        fields = words.fields_of(codes, bits, form.shape[1]).index_select(1, order[start:stop])
        codes = words.as_bytes(words.words_of(fields, bits))[:, : -(-len(columns) * bits // 8)]
    size = math.gcd(form.block_size, start, stop % form.shape[1])
    if form.groups == 1 and form.code not in FP4_GROUPS:
        size = len(columns)
    groups = torch.arange(start, stop, size) // form.block_size
    scales, zeros = (x if x is None else x[:, groups] for x in (scales, zeros))
    shape = len(codes), len(columns)
    form = dataclasses.replace(form, shape=shape, block_size=size, has_order=False)
    return PlainWeight(form, Parts(codes, scales, zeros, global_scale), plain.nibbles)
