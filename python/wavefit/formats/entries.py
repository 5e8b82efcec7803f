"""Reads one weight's entries from a checkpoint, and checks their types and shapes."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from wavefit._packed_format import FP4_GROUPS, Parts
from wavefit._plain_weight import PlainWeight
from wavefit.formats.base import Shape, Tensors, Weight

FLOATS = ("BF16", "F16", "F32")
EIGHT_BIT = ("F8_E4M3", "F8_E5M2", "I8")
_SCALE_TYPES = {"mxfp4": ("U8", "F8_E8M0"), "nvfp4": ("F8_E4M3",)}


class Entries(NamedTuple):
    """Those of one weight, by the ends of their keys. Errors name the whole key."""

    tensors: Tensors
    stem: str

    def has(self, name: str) -> bool:
        return self.stem + name in self.tensors

    def shape(self, name: str, rank: int | None = None) -> Shape:
        if not self.has(name):
            raise ValueError(f"{self.stem + name!r} is missing from the checkpoint")
        shape = self.tensors.shape(self.stem + name)
        if rank not in (None, len(shape)) or 0 in shape:
            raise self.error(name, f"has shape {list(shape)}, which no weight of this format has")
        return shape

    def type_name(self, name: str) -> str:
        self.shape(name)
        return self.tensors.type_name(self.stem + name)

    def read(self, name: str, types: Sequence[str], *shapes: Shape) -> Tensor:
        """It must have one of `shapes`, if there are any."""
        if (kind := self.type_name(name)) not in types:
            raise self.error(name, f"is {kind}, but must be {' or '.join(types)}")
        if shapes and self.shape(name) not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise self.error(name, f"has shape {list(self.shape(name))}, but must have {wanted}")
        return self.tensors[self.stem + name]

    def scalar(self, name: str) -> Tensor:
        return self.read(name, FLOATS, (), (1,), (1, 1)).float().reshape(())

    def group_size(self, name: str, axis: int, k: int, declared: Collection[int]) -> int:
        """That of the config's sizes which gives the scales `name` their number of groups."""
        groups = self.shape(name, 2)[axis]
        sizes = [k if size == -1 else size for size in declared]
        if fitting := [size for size in sizes if -(-k // size) == groups]:
            return min(fitting, key=lambda size: (k % size, size))
        problem = f"has {groups} groups of K = {k}, but the config's sizes are {sorted(declared)}"
        raise self.error(name, problem)

    def fp4(self, name: str, code: str, global_scale: Tensor | None = None) -> Weight:
        """Every format has the same bytes, and calls their scales weight_scale."""
        n, width = self.shape(name, 2)
        groups = n, -(-2 * width // FP4_GROUPS[code])
        scales = self.read("weight_scale", _SCALE_TYPES[code], groups)
        scales = scales.view(torch.uint8) if code == "mxfp4" else scales
        parts = Parts(self.read(name, ["U8"]), scales, None, global_scale)
        return Weight(PlainWeight.of(parts, code, k=2 * width))

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.stem + name!r} {problem}")

    def is_set(self, name: str) -> bool:
        return self.has(name) and bool(self.tensors[self.stem + name].float().any())
