"""Cuts quantised weights into parts that hold exactly the values that they had in the whole."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wavefit._eight_bit import BLOCK
from wavefit._format4bit import BLOCK_SIZES, NESTED_BLOCKS
from wavefit._packed import PackedWeight
from wavefit._preshuffled import PreshuffledWeight, preshuffle, unshuffle
from wavefit._weight4bit import Weight4bit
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
    scaling, matrix_axis = scaling_of(scale, weight.shape), part.axis - len(weight.shape) + 2
    if scaling == "block" and matrix_axis >= 0:
        _require_multiples(part, BLOCK, f"the {BLOCK}x{BLOCK} blocks of the weight's scales")
        scale = part._replace(sizes=tuple(-(-size // BLOCK) for size in part.sizes)).of(scale)
    elif scale.numel() > 1 and (matrix_axis < 0 or (scaling == "row" and matrix_axis == 0)):
        scale = part.of(scale)
    else:
        scale = scale.clone()
    return preshuffle(unshuffle(weight).narrow(part.axis, part.start, part.size)), scale
