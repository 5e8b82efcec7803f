"""How to quantise a model's layers."""

import warnings
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from wavefit._arrays import float_dtype_name
from wavefit._format4bit import check_block_size
from wavefit._four_bit import quantize_4bit
from wavefit.torch.nn.linear4bit import Linear4bit
from wavefit.torch.nn.linear_fp8 import LinearFP8, check_scaling
from wavefit.torch.nn.storage import EightBit, FourBit, Stored

# What each scheme takes, besides compute_dtype.
_OPTIONS = {
    "nf4": ("block_size", "nested"),
    "fp4": ("block_size", "nested"),
    "fp8": ("scaling", "trainable"),
    "int8": ("scaling",),
}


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
        if self.scheme not in tuple(_OPTIONS):
            raise ValueError(
                f"scheme is {self.scheme!r}, but must be 'nf4', 'fp4', 'fp8' or 'int8'"
            )
        check_block_size(self.block_size)
        check_scaling(self.scaling)
        if self.compute_dtype is not None:
            float_dtype_name(self.compute_dtype, "compute_dtype")
        if self.trainable and self.scheme != "fp8":
            raise ValueError(f"trainable is set, but is for 'fp8', not {self.scheme!r}")
        taken = ("scheme", "compute_dtype", *_OPTIONS[self.scheme])
        for field in fields(self):
            if field.name not in taken and getattr(self, field.name) != field.default:
                takers = " and ".join(repr(s) for s in _OPTIONS if field.name in _OPTIONS[s])
                message = f"{field.name} is for {takers}, and does nothing in {self.scheme!r}"
                warnings.warn(message, stacklevel=4)

    @property
    def has_8_bits(self) -> bool:
        return "scaling" in _OPTIONS[self.scheme]

    @property
    def element_size(self) -> float:
        """About how many bytes a weight's element takes."""
        return 1 if self.has_8_bits else 0.5 + (1 if self.nested else 4) / self.block_size

    def empty_layer(self, in_features: int, out_features: int) -> Linear4bit | LinearFP8:
        """On the meta device, with no bias."""
        sizes = in_features, out_features, False
        if self.has_8_bits:
            options: dict[str, Any] = {"scaling": self.scaling, "trainable": self.trainable}
            return LinearFP8(*sizes, "meta", weight_dtype=self.scheme, **options)
        format_ = self.compute_dtype, self.nested, self.scheme
        return Linear4bit(*sizes, *format_, device="meta", block_size=self.block_size)

    def quantized(self, dense: Tensor) -> Stored:
        """From [N, K] or [E, N, K]."""
        dense = dense.detach()
        if self.has_8_bits:
            return EightBit.from_dense(dense, self.scheme, self.scaling)
        options: dict[str, Any] = {"block_size": self.block_size, "nested": self.nested}
        return FourBit(quantize_4bit(dense, code=self.scheme, **options))

    def difference_from(self, module: Any) -> str | None:
        """How a layer that is wavefit's already differs from what this would have made."""
        stored = module.stored
        if stored is None or self.trainable:
            if module_trains := getattr(module, "trainable", False):
                return None if self.trainable else "trainable, until its quantize() is called"
            return None if stored is None and not module_trains else "frozen"
        if stored.scheme != self.scheme:
            return f"in {stored.scheme}"
        if self.compute_dtype not in (None, getattr(module, "compute_dtype", self.compute_dtype)):
            return f"quantised with compute_dtype={module.compute_dtype}"
        if self.has_8_bits:
            return None if stored.has_scaling(self.scaling) else f"scaled by {stored.scaling}"
        q = stored.quantized
        if (q.block_size, q.nested) == (self.block_size, self.nested):
            return None
        return f"quantised with block_size={q.block_size} and nested={q.nested}"
