"""bitsandbytes' NF4 and FP4."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from wavefit import _checkpoint4bit
from wavefit._arrays import dtype_name
from wavefit._format4bit import NESTED_BLOCKS, check_code
from wavefit._weight4bit import Weight4bit
from wavefit.formats.base import (
    COMPUTE_DTYPES,
    Format,
    Model,
    Shape,
    Tensors,
    UnsupportedFormatError,
    Weight,
    check_shape,
)
from wavefit.formats.packed import values_of


class Bitsandbytes(Format):
    description = "bitsandbytes 4-bit"

    @classmethod
    def read_config(cls, fields: dict[str, Any], config: dict[str, Any], name: str) -> Self | None:
        if fields.get("load_in_8bit"):
            raise UnsupportedFormatError("bitsandbytes 8-bit")
        if not (fields.get("load_in_4bit") or fields.get("_load_in_4bit")):
            return None
        code = check_code(fields.get("bnb_4bit_quant_type", "fp4"), "bnb_4bit_quant_type")
        return cls(code, COMPUTE_DTYPES.get(str(fields.get("bnb_4bit_compute_dtype"))))

    @classmethod
    def write_config(cls, model: Model) -> dict[str, Any] | None:
        weights = [weight.quantized for weight in model.weights]
        if not all(type(q) is Weight4bit and len(q.shape) == 2 for q in weights):
            return None
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": weights[0].code,
            "bnb_4bit_use_double_quant": weights[0].nested,
            "bnb_4bit_compute_dtype": model.compute_dtype,
            "bnb_4bit_quant_storage": dtype_name(weights[0].packed.dtype),
            "llm_int8_skip_modules": model.dense_layers,
        }

    def holds(self, tensors: Tensors, key: str) -> bool:
        return tensors.type_name(key) == "U8" or super().holds(tensors, key)

    def entries(self, tensors: Container[str], key: str) -> list[str]:
        return _checkpoint4bit.entries(tensors, key)

    def read(self, tensors: Tensors, key: str, shape: Shape | None = None) -> Weight:
        q = Weight4bit.from_state_dict(tensors, key)
        check_shape(q.shape, shape, key)
        return Weight(q.stored_as(torch.uint8))  # or stacked experts might differ in it

    def dequantize(self, tensors: Tensors, key: str) -> Tensor:
        return values_of(self.read(tensors, key))

    def can_stack(self, tensors: Tensors, keys: Sequence[str], shape: Shape, parts: int) -> bool:
        block_size = Weight4bit.from_state_dict(tensors, keys[0]).block_size
        return shape[1] // parts * shape[2] % block_size == 0

    def stack(self, weights: Mapping[str, Weight], shape: Shape) -> Weight:
        """Each matrix's nested scales have an offset of their own, so the stack has plain ones."""
        matrices = {key: weight.quantized for key, weight in weights.items()}
        first_key, first = next(iter(matrices.items()))
        for key, q in matrices.items():
            if (q.code, q.block_size) != (first.code, first.block_size):
                raise ValueError(
                    f"{key!r} is {q.code} in blocks of {q.block_size}, but {first_key!r} is "
                    f"{first.code} in blocks of {first.block_size}"
                )
        return Weight(end_to_end(list(matrices.values()), shape))


def end_to_end(weights: Sequence[Weight4bit], shape: Shape) -> Weight4bit:
    """One weight with plain scales, from several that each end with a whole block."""
    arrays = {
        "packed": torch.cat([q.packed for q in weights]),
        "absmax": torch.cat([plain_scales(q) for q in weights]),
    }
    return Weight4bit(replace(weights[0]._format, shape=shape, nested=False), arrays)


def plain_scales(q: Weight4bit) -> Tensor:
    """Rounded after each step, as the kernels round them."""
    scales: Tensor = q._arrays["absmax"]
    if not q.nested:
        return scales
    outer = q._arrays["nested_absmax"].repeat_interleave(NESTED_BLOCKS)[: len(scales)]
    codes: Tensor = q._arrays["nested_code"][scales.int()]
    return codes.mul_(outer).add_(q._arrays["nested_offset"])
