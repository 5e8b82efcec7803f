"""A linear layer whose weight is kept in 4 bits."""

from typing import Any

import torch
from torch import Tensor

from wavefit._format4bit import check_block_size, check_code
from wavefit.torch.nn.storage import FourBit
from wavefit.torch.nn.weight_only_linear import WeightOnlyLinear


class Linear4bit(WeightOnlyLinear):
    """`nn.Linear` with a frozen 4-bit weight. Its arguments and state dict are bitsandbytes'.

    A new layer holds a dense weight, so that one can be loaded or copied into it. That is
    quantised by `quantize()`, by a move to another device, or by the first call. From then on
    `weight` is a QuantizedWeight, and `quantized` is the Weight4bit that it holds.
    """

    SETTINGS = ("compute_dtype", "compress_statistics", "quant_type", "quant_storage", "block_size")
    _kind = FourBit

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
        *,
        block_size: int = 64,
    ) -> None:
        super().__init__(input_features, output_features, bias, device)
        self.compute_dtype = compute_dtype
        self.compress_statistics = compress_statistics
        self.quant_type = check_code(quant_type, "quant_type")
        self.quant_storage = quant_storage
        self.block_size = check_block_size(block_size)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, in `dtype` or else the type that they were quantised from."""
        return super().dequantize(dtype or self.quantize().dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quant_type={self.quant_type}, block_size={self.block_size}"

    def _encode(self, dense: Tensor) -> FourBit:
        options = self.block_size, self.compress_statistics, self.quant_storage
        return FourBit.from_dense(dense, self.quant_type, *options)

    def _describe_weight(self) -> None:
        q = self.quantized
        self.quant_type, self.block_size = q.code, q.block_size
        self.compress_statistics, self.quant_storage = q.nested, q.packed.dtype
