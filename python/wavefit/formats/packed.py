"""The entries that a layer's state dict has for a packed weight."""

from collections.abc import Container

import torch
from torch import Tensor

from wavefit import _plain_weight
from wavefit._four_bit import dequantize_4bit
from wavefit._packed import pack
from wavefit._plain_weight import STATE_SUFFIX, PlainWeight
from wavefit.formats.base import Format, Shape, Tensors, Weight, check_weight_shape
from wavefit.formats.fp8 import SCALE_SUFFIX, activation_scale_key
from wavefit.formats.scales import dequantized


class PackedEntries(Format):
    def entries(self, tensors: Container[str], key: str) -> list[str]:
        is_packed = key + STATE_SUFFIX in tensors or f"{key}.scales" in tensors
        return _plain_weight.entries(tensors, key) if is_packed else []

    def read(self, tensors: Tensors, key: str, shape: Shape | None = None) -> Weight:
        plain = PlainWeight.from_state_dict(tensors, key)
        check_weight_shape(plain.shape, shape, key)
        return Weight(plain)

    def dequantize(self, tensors: Tensors, key: str) -> Tensor:
        return values_of(self.read(tensors, key))


def values_of(weight: Weight) -> Tensor:
    """Of a weight as any format reads it, in float32."""
    q, scale, _ = weight
    if scale is not None:
        return dequantized(q, scale, torch.float32)
    q = pack(q) if isinstance(q, PlainWeight) else q
    dense: Tensor = dequantize_4bit(q, dtype=torch.float32)
    return dense


def pop_weight(state_dict: dict[str, Tensor], key: str) -> Weight:
    """Takes the entries of a packed or 8-bit layer out of its state dict."""
    if key + STATE_SUFFIX not in state_dict:
        static = state_dict.pop(activation_scale_key(key), None)
        return Weight(state_dict.pop(key), state_dict.pop(key + SCALE_SUFFIX), static)
    entries = {name: state_dict.pop(name) for name in _plain_weight.entries(state_dict, key)}
    return Weight(PlainWeight.from_state_dict(entries, key))


def entries_of(weight: Weight, key: str) -> dict[str, Tensor]:
    """The inverse, for a weight with no static scale."""
    if isinstance(weight.quantized, PlainWeight):
        return weight.quantized.state_dict(key)
    return {key: weight.quantized, key + SCALE_SUFFIX: weight.scale}
