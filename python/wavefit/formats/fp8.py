"""transformers' FP8 in blocks. wavefit's own format has its entries for every 8-bit weight."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from wavefit._checkpoints import entry
from wavefit._eight_bit import BLOCK, scales_shape
from wavefit.formats.base import (
    Format,
    Model,
    Shape,
    Tensors,
    UnsupportedFormatError,
    Weight,
    check_shape,
    check_weight_shape,
)
from wavefit.formats.scales import check_stored_scale, dequantized, scaling_of

SCALE_SUFFIX = "_scale_inv"


class BlockFP8(Format):
    description = f"FP8 in blocks of {BLOCK} x {BLOCK}"
    splits_experts = True

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        blocks = fields.get("weight_block_size")
        if fields.get("quant_method") != "fp8" or not blocks:
            return None
        if blocks != [BLOCK, BLOCK]:
            raise UnsupportedFormatError(f"FP8 {blocks} block")
        if fields.get("expert_dtype", config.get("expert_dtype", "fp8")) != "fp8":
            raise UnsupportedFormatError("FP8 with FP4 experts")
        return cls("fp8")

    @classmethod
    def write_config(cls, model: Model) -> dict[str, Any] | None:
        for q, scale, activation_scale in model.weights:
            if scale is None or q.dtype is not torch.float8_e4m3fn or activation_scale is not None:
                return None
            if scale.shape != scales_shape(q.shape, "128x128"):
                return None
        if not (model.rounds_inputs and model.splits_into_matrices(BLOCK)):
            return None
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": model.dense_layers + model.dense_experts,
        }

    def check(self, tensors: Tensors) -> None:
        for key in tensors:
            if key + SCALE_SUFFIX in tensors and len(tensors.shape(key)) > 1:
                expected = scales_shape(tensors.shape(key), "128x128")
                check_shape(tensors.shape(key + SCALE_SUFFIX), expected, key + SCALE_SUFFIX)

    def holds(self, tensors: Tensors, key: str) -> bool:
        needs_scales = tensors.type_name(key) not in ("BF16", "F16", "F32", "F64", "U8")
        return needs_scales or super().holds(tensors, key)

    def entries(self, tensors: Container[str], key: str) -> list[str]:
        possible = key, key + SCALE_SUFFIX, activation_scale_key(key)
        return [each for each in possible if each in tensors]

    def read(self, tensors: Tensors, key: str, shape: Shape | None = None) -> Weight:
        if (kind := tensors.type_name(key)) not in ("F8_E4M3", "F8_E5M2", "I8"):
            raise ValueError(f"{key!r} is {kind}, but a weight with scales must be FP8 or int8")
        w8, scale = tensors[key], entry(tensors, key + SCALE_SUFFIX)
        check_weight_shape(w8.shape, shape, key)
        check_stored_scale(scale, w8.shape, key + SCALE_SUFFIX)
        scaling_of(scale, w8.shape, repr(key + SCALE_SUFFIX))
        if scale.dtype is torch.uint8:  # ue8m0: an exponent alone
            scale = torch.exp2(scale.float() - 127)
        if not scale.is_floating_point():
            raise ValueError(f"{key + SCALE_SUFFIX!r} is {scale.dtype}, but must be a float type")
        if (w8.ndim, *scale.shape) == (2, 1):  # a linear layer keeps one scale as a scalar
            scale = scale.reshape(())
        return Weight(w8, scale.float(), tensors.get(activation_scale_key(key)))

    def dequantize(self, tensors: Tensors, key: str) -> Tensor:
        w8, scale, _ = self.read(tensors, key)
        return dequantized(w8, scale, torch.float32)

    def can_stack(self, tensors: Tensors, keys: Sequence[str], shape: Shape, parts: int) -> bool:
        return parts == 1 or shape[1] // parts % BLOCK == 0

    def stack(self, weights: Mapping[str, Weight], shape: Shape) -> Weight:
        first_key, (first, _, _) = next(iter(weights.items()))
        for key, (w8, scale, _) in weights.items():
            check_shape(scale.shape, scales_shape(w8.shape, "128x128"), key + SCALE_SUFFIX)
            if w8.dtype != first.dtype:
                raise ValueError(f"{key!r} is {w8.dtype}, but {first_key!r} is {first.dtype}")
        codes = torch.cat([weight.quantized.view(torch.uint8) for weight in weights.values()])
        scales = torch.cat([weight.scale for weight in weights.values()])
        return Weight(codes.view(first.dtype).view(shape), scales.unflatten(0, (shape[0], -1)))


def activation_scale_key(key: str) -> str:
    stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
    return f"{stem}activation_scale"
