"""What the linear layers that round only their weights share."""

from typing import Any, Self

import torch
from torch import Tensor

from wavefit._weight4bit import Weight4bit
from wavefit.torch.nn.quantized_linear import QuantizedLinear
from wavefit.torch.nn.storage import WeightOnly
from wavefit.torch.nn.weight import QuantizedWeight, store, stored_of
from wavefit.torch.nn.weight_module import autocasts


class WeightOnlyLinear(QuantizedLinear):
    compute_dtype: torch.dtype | None

    @classmethod
    def from_quantized(
        cls, q: Any, bias: Tensor | None = None, *, compute_dtype: torch.dtype | None = None
    ) -> Self:
        """A layer that shares the memory of `q`, which is [out_features, in_features]."""
        stored = store(q, None) if isinstance(q, Weight4bit) else None
        if not isinstance(stored, cls._kind):
            raise TypeError(f"q is a {type(q).__name__}, which a {cls.__name__} cannot hold")
        if len(q.shape) != 2:
            raise ValueError(f"q has shape {list(q.shape)}, but must have two axes")
        return cls.from_stored(stored, bias, q.dtype, compute_dtype=compute_dtype)

    def forward(self, input: Tensor) -> Tensor:
        parameters = self._parameters  # quicker than Module.__getattr__
        weight: Any = parameters.get("weight")
        if type(weight) is not QuantizedWeight:
            return self._first_call(input)
        bias, given = parameters["bias"], input.dtype
        # PEFT widens a 16-bit model's other parameters, and so this input, without a module's cast.
        dtype = self.compute_dtype or (self.dense_dtype if given is torch.float32 else given)
        stored: WeightOnly = stored_of(weight)
        if dtype is given or autocasts(input):
            return stored.linear(input, bias)
        if not given.is_floating_point:
            raise TypeError(f"input is {given}, but must be of a floating-point type")
        return stored.linear(input.to(dtype), bias).to(given)
