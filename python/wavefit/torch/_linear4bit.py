"""A linear layer whose weight is kept in 4 bits."""

from typing import Any

import torch
from torch import Tensor, nn

from wavefit import _checkpoint4bit
from wavefit._format4bit import check_block_size, check_code
from wavefit._four_bit import quantize_4bit
from wavefit._weight4bit import Weight4bit
from wavefit.torch._quantized_linear import Move, QuantizedLinear, as_parameter, autocasts
from wavefit.torch.functional import dequantize_4bit, gemm_4bit


class Linear4bit(QuantizedLinear[Weight4bit]):
    """`nn.Linear` with a frozen 4-bit weight. Its arguments and state dict are bitsandbytes'.

    A new layer holds a dense weight, so that one can be loaded or copied into it. That is
    quantised by `quantize()`, by a move to another device, or by the first call. From then on
    `weight` is the packed bytes, and `quantized` is the whole Weight4bit.
    """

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

    @classmethod
    def from_quantized(
        cls,
        q: Weight4bit,
        bias: Tensor | None = None,
        *,
        compute_dtype: torch.dtype | None = None,
    ) -> "Linear4bit":
        """A layer that shares the memory of `q`, which is [out_features, in_features]."""
        if len(q.shape) != 2:
            raise ValueError(f"q has shape {list(q.shape)}, but must have two axes")
        layer = cls(q.shape[1], q.shape[0], False, compute_dtype, device="meta")
        layer._adopt(q)
        layer.bias = as_parameter(bias)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        q = self.quantized
        if q is None:
            return self._first_call(input)
        bias = self._parameters["bias"]  # quicker than Module.__getattr__
        given = input.dtype
        # PEFT widens a 16-bit model's other parameters, and so this input, without a module's cast.
        dtype = self.compute_dtype or (self.dense_dtype if given is torch.float32 else given)
        if dtype is given or autocasts(input):
            return gemm_4bit(input, q, bias)
        if not given.is_floating_point:  # as after a cast to `weight.dtype`
            raise TypeError(f"input is {given}, but must be of a floating-point type")
        return gemm_4bit(input.to(dtype), q, bias).to(given)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, as [out_features, in_features]."""
        return dequantize_4bit(self.quantize(), dtype=dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quant_type={self.quant_type}, block_size={self.block_size}"

    def _quantized_from(self, dense: Tensor) -> Weight4bit:
        q = quantize_4bit(
            dense, code=self.quant_type, block_size=self.block_size, nested=self.compress_statistics
        )
        return q.stored_as(self.quant_storage)

    def _encode(self, dense: Tensor) -> None:
        self._adopt(self._quantized_from(dense))

    def _adopt(self, q: Weight4bit) -> None:
        self.weight = nn.Parameter(q.packed, requires_grad=False)
        self.quantized = q
        self.quant_type, self.block_size = q.code, q.block_size
        self.compress_statistics, self.quant_storage = q.nested, q.packed.dtype

    def _mapped(self, q: Weight4bit, move: Move) -> Weight4bit:
        arrays = {name: move(array) for name, array in q._arrays.items()}
        return q if arrays["packed"] is q.packed else Weight4bit(q._format, arrays)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.quantized is None:
            return
        entries = self.quantized.state_dict(prefix + "weight")
        # Where something cast `weight` as if its bytes were numbers, the true ones are saved.
        if self.weight.dtype == self.quant_storage:
            del entries[prefix + "weight"]
        destination.update(entries)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        key = prefix + "weight"
        entries = _checkpoint4bit.entries(state_dict, key)
        q = self._incoming(state_dict, key) if entries else None
        if q is not None:
            if not local_metadata.get("assign_to_params_buffers") and not self.weight.is_meta:
                q = q.to(self.weight.device, copy=True)
            self._adopt(q)
            # The base class then finds a weight that it has nothing to do about.
            state_dict = {name: value for name, value in state_dict.items() if name not in entries}
            state_dict[key] = self.weight
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def _incoming(self, state_dict: dict[str, Any], key: str) -> Weight4bit | None:
        """The quantised weight to load, or None to load a dense one as nn.Linear does."""
        shape = (self.out_features, self.in_features)
        alone = _checkpoint4bit.entries(state_dict, key) == [key]
        if alone and state_dict[key].shape == shape and state_dict[key].is_floating_point():
            return None if self.quantized is None else self._quantized_from(state_dict[key])
        q = Weight4bit.from_state_dict(state_dict, key)
        if q.shape != shape:
            raise ValueError(f"{key!r} has shape {list(q.shape)}, but the layer's is {list(shape)}")
        return q
