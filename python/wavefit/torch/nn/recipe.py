"""How to quantise a model's layers."""

import math
import warnings
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wavefit._arrays import dtype_name, float_dtype_name
from wavefit._checks import one_of
from wavefit._format4bit import check_block_size
from wavefit._frameworks import framework_of
from wavefit.formats.rounding import check_group_size, default_group, largest_finite
from wavefit.torch.nn.linear4bit import Linear4bit
from wavefit.torch.nn.linear_fp8 import LinearFP8
from wavefit.torch.nn.linear_packed import LinearPacked
from wavefit.torch.nn.storage import SCALINGS, Stored


class _Scheme(NamedTuple):
    linear: Any
    options: tuple[str, ...]
    """Those of a recipe that its weights take, in the order of `from_dense`."""


_SCHEMES = {
    **dict.fromkeys(("nf4", "fp4"), _Scheme(Linear4bit, ("block_size", "nested"))),
    **dict.fromkeys(("fp8", "int8"), _Scheme(LinearFP8, ("scaling",))),
    "int4": _Scheme(LinearPacked, ("group_size",)),
    **dict.fromkeys(("mxfp4", "nvfp4"), _Scheme(LinearPacked, ())),
}
LINEARS = {scheme.linear for scheme in _SCHEMES.values()}


def linear_for(stored: Stored) -> Any:
    return next(kind for kind in LINEARS if isinstance(stored, kind._kind))


@dataclass(frozen=True)
class Recipe:
    """The arguments of `convert` that say what a layer becomes."""

    scheme: str
    block_size: int = 64
    nested: bool = True
    compute_dtype: torch.dtype | None = None
    scaling: str = "row"
    trainable: bool = False
    group_size: int | None = None

    def __post_init__(self) -> None:
        one_of(_SCHEMES, self.scheme, "scheme")
        check_block_size(self.block_size)
        check_group_size(self.group_size)
        one_of(SCALINGS, self.scaling, "scaling")
        if self.compute_dtype is not None:
            float_dtype_name(self.compute_dtype, "compute_dtype")
        if self.trainable and self.scheme != "fp8":
            raise ValueError(f"trainable is set, but is for 'fp8', not {self.scheme!r}")
        for field in fields(self):
            takers = [name for name, scheme in _SCHEMES.items() if field.name in scheme.options]
            if takers and self.scheme not in takers and getattr(self, field.name) != field.default:
                schemes = " and ".join(map(repr, takers))
                message = f"{field.name} is for {schemes}, and does nothing in {self.scheme!r}"
                warnings.warn(message, stacklevel=4)

    @property
    def _linear(self) -> Any:
        return _SCHEMES[self.scheme].linear

    @property
    def _options(self) -> list[Any]:
        return [getattr(self, name) for name in _SCHEMES[self.scheme].options]

    @property
    def element_size(self) -> float:
        """About how many bytes a weight's element takes."""
        size: float = self._linear._kind.element_size(self.scheme, *self._options)
        return size

    def empty_layer(self, in_features: int, out_features: int) -> Any:
        """On the meta device, with no bias."""
        settings = vars(self) | {
            "code": self.scheme,
            "quant_type": self.scheme,
            "compress_statistics": self.nested,
            "weight_dtype": getattr(torch, dtype_name(self.scheme), None),
        }
        return self._linear.empty(in_features, out_features, **settings)

    def check(self, dense: Tensor, name: str) -> None:
        """Raises if `quantized` would."""
        float_dtype_name(dense.dtype, name)
        framework_of(dense, name).placement(dense, name)
        if self._linear is LinearPacked and dense.numel():
            largest_finite(dense, name, self.scheme)

    def for_depths(self, *depths: int) -> "Recipe":
        """With one group size for weights of each of these K, if none was chosen."""
        if self.scheme != "int4" or self.group_size is not None:
            return self
        with warnings.catch_warnings(action="ignore"):  # they were given when it was made
            return replace(self, group_size=default_group(math.gcd(*depths)))

    def quantized(self, dense: Tensor) -> Stored:
        """From [N, K] or [E, N, K]."""
        kind = self._linear._kind
        stored: Stored = kind.from_dense(dense.detach(), self.scheme, *self._options)
        return stored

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
        difference: str | None = stored.difference_from(*self._options)
        return difference
