"""A linear layer whose weight is kept in 4 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from wavefit import _checkpoint4bit
from wavefit._format4bit import check_block_size, check_code
from wavefit._four_bit import gemm_4bit, quantize_4bit
from wavefit._weight4bit import Weight4bit


class _Product(torch.autograd.Function):
    """The weight is frozen, so only the input and the bias get gradients."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, q: Weight4bit, bias: torch.Tensor | None) -> Any:
        ctx.q = q
        return gemm_4bit(x, q, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        wants_input, _, wants_bias = ctx.needs_input_grad
        grad_input = gemm_4bit(grad, ctx.q, transpose=False) if wants_input else None
        grad_bias = grad[None].flatten(0, -2).sum(0, dtype=torch.float32) if wants_bias else None
        return grad_input, None, grad_bias


class Linear4bit(nn.Linear):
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
        self.weight.requires_grad_(False)
        self.compute_dtype = compute_dtype
        self.compress_statistics = compress_statistics
        self.quant_type = check_code(quant_type, "quant_type")
        self.quant_storage = quant_storage
        self.block_size = check_block_size(block_size)
        self.quantized: Weight4bit | None = None

    @classmethod
    def from_quantized(
        cls,
        q: Weight4bit,
        bias: torch.Tensor | None = None,
        *,
        compute_dtype: torch.dtype | None = None,
    ) -> "Linear4bit":
        """A layer that shares the memory of `q`, which is [out_features, in_features]."""
        if len(q.shape) != 2:
            raise ValueError(f"q has shape {list(q.shape)}, but must have two axes")
        layer = cls(q.shape[1], q.shape[0], False, compute_dtype, device="meta")
        layer._adopt(q)
        if bias is not None:
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        return layer

    def quantize(self) -> Weight4bit:
        """Quantises the dense weight, if that is still to do."""
        if self.quantized is not None:
            return self.quantized
        # A first call under inference_mode must not leave a weight that training cannot use.
        with torch.inference_mode(False):
            return self._adopt(self._encode(self.weight))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        q = self.quantized or self.quantize()
        bias = self._parameters["bias"]  # quicker than Module.__getattr__
        dtype = self.compute_dtype
        x = input if dtype is None or input.dtype is dtype else input.to(dtype)
        if torch.is_grad_enabled() and (
            x.requires_grad or (bias is not None and bias.requires_grad)
        ):
            y: torch.Tensor = _Product.apply(x, q, bias)
        else:
            y = gemm_4bit(x, q, bias)
        return y if x is input else y.to(input.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quant_type={self.quant_type}, block_size={self.block_size}"

    def _encode(self, dense: torch.Tensor) -> Weight4bit:
        q = quantize_4bit(
            dense, code=self.quant_type, block_size=self.block_size, nested=self.compress_statistics
        )
        return q.stored_as(self.quant_storage)

    def _adopt(self, q: Weight4bit) -> Weight4bit:
        self.weight = nn.Parameter(q.packed, requires_grad=False)
        self.quantized = q
        self.quant_type, self.block_size = q.code, q.block_size
        self.compress_statistics, self.quant_storage = q.nested, q.packed.dtype
        return q

    def _apply(
        self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> "Linear4bit":
        """Follows `fn` to its device, but keeps casts away from the packed bytes and scales."""
        source = self.weight.device
        if self.quantized is None:
            super()._apply(fn, recurse)
            if self.weight.device != source and "meta" not in (
                source.type,
                self.weight.device.type,
            ):
                self.quantize()
            return self
        moved = self.quantized.to(fn(torch.empty(0, dtype=torch.uint8, device=source)).device)
        weight, self._parameters["weight"] = self._parameters["weight"], None
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight
        if moved is not self.quantized:
            self._adopt(moved)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        if self.quantized is not None:  # which holds the same bytes
            state["_parameters"] = state["_parameters"] | {"weight": None}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.quantized is not None:
            self._adopt(self.quantized)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.quantized is not None:
            for key, tensor in self.quantized.state_dict(prefix + "weight").items():
                destination.setdefault(key, tensor)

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
            return None if self.quantized is None else self._encode(state_dict[key])
        q = Weight4bit.from_state_dict(state_dict, key)
        if q.shape != shape:
            raise ValueError(f"{key!r} has shape {list(q.shape)}, but the layer's is {list(shape)}")
        return q
