"""One projection of all of a layer's experts, frozen in 4 or 8 bits."""

import torch
from torch import Tensor

from wavefit.torch._weight import QuantizedWeight, stored_of
from wavefit.torch._weight_formats import Stored
from wavefit.torch._weight_module import WeightModule


class ExpertsWeight(WeightModule):
    """`weight` is [E, N, K]."""

    _kind = Stored
    weight: QuantizedWeight

    def __init__(
        self, stored: Stored, dense_dtype: torch.dtype, compute_dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.dense_dtype, self.compute_dtype = dense_dtype, compute_dtype
        self._adopt(stored, dense_dtype)

    @property
    def weight_scale_inv(self) -> Tensor | None:
        scale: Tensor | None = self.stored.scale
        return scale

    def forward(self, rows: Tensor, offs: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = stored_of(self.weight).grouped(rows, offs, bias)
        return y

    def operand_dtype(self, given: torch.dtype) -> torch.dtype:
        """As a Linear4bit chooses it."""
        return self.compute_dtype or (self.dense_dtype if given is torch.float32 else given)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, as [E, N, K]."""
        return self.weight.dequantize(dtype or self.dense_dtype)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "weight" and param is not None and not isinstance(param, QuantizedWeight):
            stored = self.stored.encode(param.detach())
            param = QuantizedWeight(QuantizedWeight(stored, param.dtype))  # type: ignore[assignment]
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        return repr(self.quantized)
