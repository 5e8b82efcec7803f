"""FP8 with one scale for each weight, as AutoFP8 and Quark write it."""

from typing import Any, Self

from torch import Tensor

from wavefit.formats import byte_weights
from wavefit.formats.base import Notes, Weight
from wavefit.formats.entries import Entries
from wavefit.formats.foreign import Foreign


class PlainFP8(Foreign):
    description = "FP8 by tensor"
    MARKS = ("weight_scale",)
    OTHERS = ("weight", "input_scale")
    EXCLUSIONS = "ignored_layers"

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        is_ours = fields.get("quant_method") == "fp8" and not fields.get("weight_block_size")
        rounds = fields.get("activation_scheme", "dynamic") in ("dynamic", "static")
        return cls("fp8", dynamic_inputs=rounds, fields=fields) if is_ours else None

    def decode(self, entries: Entries) -> Weight:
        return self.decode_bytes(entries)

    def encode(self, weight: Weight, notes: Notes) -> dict[str, Tensor]:
        return byte_weights.encode(weight, notes)
