"""PEFT's LoRA layer over a quantised one. PEFT's own would take the stored bytes for numbers."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from wavefit.torch._quantized_linear import QuantizedLinear

# The other ways to start an adapter also rewrite the base weight.
_INITIALISATIONS = (True, False, "gaussian", "orthogonal", "eva")


def lora_layer(target: Any, *args: Any, **options: Any) -> nn.Module | None:
    """As PEFT's dispatchers: the layer for `target`, or None to let the next one try."""
    base = target.get_base_layer() if hasattr(target, "get_base_layer") else target
    if not isinstance(base, QuantizedLinear) or getattr(base, "trainable", False):
        return None
    if options.get("parameter_name") is not None:
        raise ValueError(
            "target_parameters names the weight of a quantised layer, which only target_modules can"
        )
    if not base.weight.is_meta:
        base.quantize()
    return QuantizedLoraLinear(target, *args, **options)


class QuantizedLoraLinear(lora.Linear):  # type: ignore[misc]
    """Whatever needs the weight's values runs PEFT's code on a dense stand-in for the layer."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fan_in_fan_out = False  # a converted Conv1D is [out, in] like any other

    def update_layer(self, *args: Any, config: Any, **options: Any) -> None:
        if config.init_lora_weights not in _INITIALISATIONS:
            raise ValueError(
                f"init_lora_weights is {config.init_lora_weights!r}, but for a quantised layer it "
                f"must be one of {_INITIALISATIONS}"
            )
        self.fan_in_fan_out = False
        with self._dense(self._adapter_dtype()) if config.use_dora else contextlib.nullcontext():
            super().update_layer(*args, config=config, **options)

    def forward(self, x: Tensor, *args: Any, **options: Any) -> Any:
        if self.merged or self.disable_adapters or not any(self.use_dora.values()):
            return super().forward(x, *args, **options)
        with self._dense(x.dtype):  # DoRA takes the weight's norms
            return super().forward(x, *args, **options)

    def merge(self, *args: Any, **options: Any) -> None:
        warnings.warn(
            "Merging into a quantised layer rounds, which can erase a small adapter. To keep all "
            "of it, call dequantize() on the base model, and then load the adapter and merge.",
            stacklevel=1,
        )
        with self._rewriting():
            super().merge(*args, **options)

    def unmerge(self) -> None:
        with self._rewriting():
            super().unmerge()

    def _adapter_dtype(self) -> torch.dtype:
        base = self.get_base_layer()
        dtype: torch.dtype = getattr(base, "compute_dtype", None) or torch.float32
        return dtype

    def _get_base_layer_device_and_dtype(self, base_layer: Any) -> tuple[Any, torch.dtype]:
        return base_layer.weight.device, self._adapter_dtype()

    @contextlib.contextmanager
    def _dense(self, dtype: torch.dtype) -> Iterator[nn.Linear]:
        holder = self
        while hasattr(holder.base_layer, "base_layer"):
            holder = holder.base_layer
        base = holder.base_layer
        dense = nn.Linear(base.in_features, base.out_features, False, device="meta")
        dense.weight = nn.Parameter(base.dequantize(dtype), requires_grad=False)
        dense.bias = base.bias
        holder.base_layer = dense
        try:
            yield dense
        finally:
            holder.base_layer = base

    @contextlib.contextmanager
    def _rewriting(self) -> Iterator[None]:
        """Quantises the stand-in's weight, once, if an adapter went in or came out."""
        base, merged = self.get_base_layer(), list(self.merged_adapters)
        with self._dense(torch.float32) as dense:
            try:
                yield
            finally:  # one adapter may have gone in before another was refused
                if self.merged_adapters != merged:
                    base._encode(dense.weight.detach().to(base.dense_dtype))
