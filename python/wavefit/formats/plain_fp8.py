"""FP8 with one scale for each weight, as AutoFP8 and Quark write it."""

from typing import Any, Self

from torch import Tensor

from wavefit.formats.base import Notes, Weight
from wavefit.formats.foreign import Entries, Foreign, eight_bit_entries


class PlainFP8(Foreign):
    description = "FP8 by tensor"
    MARKS = ("weight_scale",)
    OTHERS = ("weight", "input_scale")
    EXCLUSIONS = "ignored_layers"

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        is_ours = fields.get("quant_method") == "fp8" and not fields.get("weight_block_size")
        return cls("fp8", fields=fields) if is_ours else None

    def decode(self, entries: Entries) -> Weight:
        return entries.eight_bit()

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        return eight_bit_entries(weight, notes)
