"""How to quantise a model's layers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wavefit._eight_bit import quantize_8bit
from wavefit._format4bit import check_block_size
from wavefit._four_bit import quantize_4bit
from wavefit._frameworks import float_dtype_name
from wavefit._preshuffled import PreshuffledWeight, preshuffle
from wavefit._weight4bit import Weight4bit
from wavefit.torch._linear4bit import Linear4bit
from wavefit.torch._linear_fp8 import _SCALINGS, LinearFP8, check_scaling

SCHEMES = ("nf4", "fp4", "fp8", "int8")

Quantized = tuple[Weight4bit | PreshuffledWeight, Tensor | None]
"""A weight, and its scales if it has 8 bits."""


@dataclass(frozen=True)
class Recipe:
    """The arguments of `convert` that say what a layer becomes."""

    scheme: str
    block_size: int = 64
    nested: bool = True
    compute_dtype: torch.dtype | None = None
    scaling: str = "row"
    trainable: bool = False

    def __post_init__(self) -> None:
        if self.scheme not in SCHEMES:
            raise ValueError(
                f"scheme is {self.scheme!r}, but must be 'nf4', 'fp4', 'fp8' or 'int8'"
            )
        check_block_size(self.block_size)
        check_scaling(self.scaling)
        if self.compute_dtype is not None:
            float_dtype_name(self.compute_dtype, "compute_dtype")
        if self.trainable and self.scheme != "fp8":
            raise ValueError(f"trainable is set, but only 'fp8' can train, not {self.scheme!r}")

    def empty_layer(self, in_features: int, out_features: int) -> Linear4bit | LinearFP8:
        """On the meta device, with no bias."""
        sizes = in_features, out_features, False
        if self.scheme in ("fp8", "int8"):
            options: dict[str, Any] = {"scaling": self.scaling, "trainable": self.trainable}
            return LinearFP8(*sizes, "meta", weight_dtype=self.scheme, **options)
        format_ = self.compute_dtype, self.nested, self.scheme
        return Linear4bit(*sizes, *format_, device="meta", block_size=self.block_size)

    @property
    def element_size(self) -> float:
        """About how many bytes a weight's element takes."""
        if self.scheme in ("fp8", "int8"):
            return 1
        return 0.5 + (1 if self.nested else 4) / self.block_size

    def quantized(self, dense: Tensor) -> Quantized:
        """From [N, K] or [E, N, K]."""
        dense = dense.detach()
        if self.scheme in ("fp8", "int8"):
            w8, scale = quantize_8bit(dense, self.scheme, scaling=_SCALINGS[self.scaling])
            return preshuffle(w8), scale
        q = quantize_4bit(dense, code=self.scheme, block_size=self.block_size, nested=self.nested)
        return q, None
