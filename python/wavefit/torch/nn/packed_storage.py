"""A layer's weight in the packed layout."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from wavefit import _plain_weight
from wavefit._packed import PackedWeight, pack
from wavefit._packed_format import FP4_GROUPS, USUAL_GROUP, PackedFormat, Parts
from wavefit.formats.rounding import format_for, rounded
from wavefit.torch.nn.shards import Part, shard_packed
from wavefit.torch.nn.storage import WeightOnly

_NAN_BYTE = 0xFF  # repeated, it is NaN in every type of scale


class _Checked(_plain_weight.PlainWeight):
    """Its values have been packed before."""

    def check_values(self) -> None:
        pass


class Packed(WeightOnly):
    """int4, int8, MXFP4 or NVFP4. Its one tensor holds the scales too."""

    SCALES = ()
    SAVES_COPIES = True
    quantized: PackedWeight
    form: PackedFormat

    @classmethod
    def of(cls, form: Any, tensors: dict[str, Tensor]) -> Self:
        return cls(PackedWeight(form, tensors["packed"]))

    @classmethod
    def from_dense(cls, dense: Tensor, code: str, group_size: int | None = None) -> Self:
        return cls(pack(rounded(dense, format_for(dense, code, group_size))))

    @staticmethod
    def element_size(code: str, group_size: int | None = None) -> float:
        if code in FP4_GROUPS:
            return 0.5 + 1 / FP4_GROUPS[code]
        return 0.5 + 2 / math.gcd(max(group_size or 0, 0), USUAL_GROUP)

    @classmethod
    def keys(cls, entries: Mapping[str, Tensor], key: str) -> list[str]:
        return _plain_weight.entries(entries, key)

    @classmethod
    def read(cls, entries: Mapping[str, Tensor], key: str) -> Self:
        return cls(PackedWeight.from_state_dict(entries, key))

    def state_dict(self, key: str) -> dict[str, Tensor]:
        return self.quantized.state_dict(key)

    def rebuilt(self, entries: Mapping[str, Tensor]) -> Self:
        nibbles = self.bits == 4
        arrays = {
            name: entries[_plain_weight.SUFFIXES[name]].view(getattr(torch, dtype))
            for name, (_, dtype) in self.form.arrays(nibbles).items()
        }
        return type(self)(pack(_Checked(self.form, Parts(**arrays), nibbles)))

    @property
    def bits(self) -> int:
        return self.form.bits

    @property
    def layout(self) -> Hashable:
        return self.form.label, self.form.block_size

    @property
    def scheme(self) -> str:
        """The scheme "int8" rounds the inputs too."""
        return "w8a16" if self.form.code == "int8" else self.form.code

    def difference_from(self, *options: Any) -> str | None:
        (wanted,), size = options or (None,), self.form.block_size
        if wanted in (None, size) or (wanted == -1 and self.form.groups == 1):
            return None
        return f"quantised with group_size={size}"

    def encode(self, dense: Tensor) -> Self:
        keeps_order = self.form.has_order and self.device.type != "meta"
        form = replace(self.form, shape=tuple(dense.shape), has_order=keeps_order)
        order = self.quantized._part("order") if keeps_order else None
        return type(self)(pack(rounded(dense, form, order)))

    def shard(self, part: Part) -> Self:
        return type(self)(shard_packed(self.quantized, part))

    def multiply(self, factor: float) -> None:
        if self.device.type != "meta":
            self.tensors["packed"].copy_(self._times(factor).packed)

    def reusable(self) -> dict[str, Tensor]:
        return {}

    def spoil(self) -> None:
        self.tensors["packed"].fill_(_NAN_BYTE)

    def _times(self, factor: float) -> PackedWeight:
        """MXFP4's scales are powers of two, so any other factor rounds its codes again."""
        plain, (fraction, exponent) = self.quantized._plain(), math.frexp(abs(factor))
        codes, scales, _, global_scale, _ = plain.parts
        if self.form.code not in FP4_GROUPS:
            scales.mul_(factor)
            return pack(plain)
        if global_scale is not None:
            global_scale.mul_(abs(factor))
        else:
            shifted = scales.int() + (exponent - 1)
            if fraction != 0.5 or not shifted.clamp(0, _NAN_BYTE - 1).equal(shifted):
                return self.encode(self.dequantize(torch.float32).mul_(factor)).quantized
            scales.copy_(shifted)
        if factor < 0:
            codes ^= 0x88
        return pack(plain)
