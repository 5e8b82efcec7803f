"""A linear layer whose weight is packed int4, int8, MXFP4 or NVFP4."""

from typing import Any

import torch
from torch import Tensor

from wavefit._checks import one_of
from wavefit._packed_format import PACKED_CODES
from wavefit.formats.rounding import check_group_size
from wavefit.torch.nn.packed_storage import Packed
from wavefit.torch.nn.weight_only_linear import WeightOnlyLinear


class LinearPacked(WeightOnlyLinear):
    """`nn.Linear` with a frozen weight in the packed layout. Its inputs are not rounded.

    A new layer holds a dense weight until `quantize()`, a move to another device, or its first
    call. From then on `weight` is a QuantizedWeight, which holds the PackedWeight `quantized`.
    `group_size` is for integers: a multiple of 32, or -1 for one scale in each row.
    """

    SETTINGS = ("compute_dtype", "code", "group_size")
    _kind = Packed

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        code: str = "int4",
        group_size: int | None = None,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.code = one_of(PACKED_CODES, code, "code")
        self.group_size = check_group_size(group_size)
        self.compute_dtype = compute_dtype

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, code={self.code}, group_size={self.group_size}"

    def _encode(self, dense: Tensor) -> Packed:
        return Packed.from_dense(dense, self.code, self.group_size)

    def _describe_weight(self) -> None:
        self.code, self.group_size = self.quantized.code, self.quantized.block_size
