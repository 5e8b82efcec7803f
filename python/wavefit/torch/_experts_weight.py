"""One projection of all of a layer's experts, frozen in 4 or 8 bits."""

from typing import Any

import torch
from torch import Tensor, nn

from wavefit._checkpoints import entry
from wavefit._preshuffled import PreshuffledWeight, preshuffle, unshuffle
from wavefit._weight4bit import Weight4bit
from wavefit.torch._ops.scales import scaling_of
from wavefit.torch._quantized_linear import Move, without_casts
from wavefit.torch.functional import dequantize_4bit, dequantize_8bit, grouped_gemm

SCALE_SUFFIX = "_scale_inv"


class ExpertsWeight(nn.Module):
    """`quantized` is [E, N, K], and `weight` is its bytes. An 8-bit one has a `scale`.

    `dense_dtype` is the type that a dense weight would have now, after any casts of the module.
    """

    def __init__(
        self,
        quantized: Weight4bit | PreshuffledWeight,
        scale: Tensor | None,
        dense_dtype: torch.dtype,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dense_dtype, self.compute_dtype = dense_dtype, compute_dtype
        self._adopt(quantized, scale)

    def forward(self, rows: Tensor, offs: Tensor, bias: Tensor | None = None) -> Tensor:
        return grouped_gemm(rows, self.quantized, offs, bias, scale_b=self.scale)

    def operand_dtype(self, given: torch.dtype) -> torch.dtype:
        """Grouped products have no fp32 form, so this is the first choice that has 16 bits."""
        for dtype in (self.compute_dtype, given, self.dense_dtype):
            if dtype is not None and dtype.itemsize == 2:
                return dtype
        return torch.bfloat16

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, as [E, N, K]."""
        if isinstance(self.quantized, Weight4bit):
            return dequantize_4bit(self.quantized, dtype=dtype or self.dense_dtype)
        assert self.scale is not None
        return dequantize_8bit(self.quantized, self.scale, dtype=dtype or self.dense_dtype)

    def extra_repr(self) -> str:
        return repr(self.quantized)

    def _adopt(self, q: Weight4bit | PreshuffledWeight, scale: Tensor | None) -> None:
        data = q.packed if isinstance(q, Weight4bit) else q.data
        self.weight = nn.Parameter(data, requires_grad=False)
        self.quantized, self.scale = q, scale

    def _apply(self, fn: Move, recurse: bool = True) -> "ExpertsWeight":
        """Follows `fn` to its device, but keeps casts away from the stored bytes and scales."""
        source, q = self.weight.device, self.quantized
        self.dense_dtype = fn(torch.empty(0, dtype=self.dense_dtype, device=source)).dtype
        move = without_casts(fn, source)
        if isinstance(q, Weight4bit):
            arrays = {name: move(array) for name, array in q._arrays.items()}
            if arrays["packed"] is not q.packed:
                self._adopt(Weight4bit(q._format, arrays), None)
        else:
            assert self.scale is not None
            data, scale = move(q.data), move(self.scale)
            if data is not q.data:
                self._adopt(PreshuffledWeight(data, q.shape, q._dtype), scale)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_parameters": {}}  # `quantized` holds the same bytes

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt(self.quantized, self.scale)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        key = prefix + "weight"
        if isinstance(self.quantized, Weight4bit):
            destination.update(self.quantized.state_dict(key))
        else:
            destination[key] = unshuffle(self.quantized)
            destination[key + SCALE_SUFFIX] = self.scale

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *rest: Any,
    ) -> None:
        key = prefix + "weight"
        if key not in state_dict:
            missing_keys.append(key)
            return
        four_bit = isinstance(self.quantized, Weight4bit)
        found = Weight4bit.from_state_dict(state_dict, key) if four_bit else state_dict[key]
        if tuple(found.shape) != self.quantized.shape:
            shape = list(self.quantized.shape)
            raise ValueError(f"{key!r} has shape {list(found.shape)}, but the layer's is {shape}")
        assign = local_metadata.get("assign_to_params_buffers") or self.weight.is_meta
        device = found.device if assign else self.weight.device
        if isinstance(found, Weight4bit):
            self._adopt(found.to(device, copy=not assign), None)
            return
        if found.itemsize != 1:
            raise TypeError(f"{key!r} is {found.dtype}, but must be an FP8 type or int8")
        scale = entry(state_dict, key + SCALE_SUFFIX)
        scaling_of(scale, found.shape, repr(key + SCALE_SUFFIX))
        self._adopt(preshuffle(found.to(device)), scale.to(device, torch.float32, copy=True))
