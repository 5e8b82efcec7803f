"""A linear layer that multiplies in 8 bits."""

from typing import Any, Self

import torch
from torch import Tensor

from wavefit._arrays import dtype_name
from wavefit._checks import one_of
from wavefit._eight_bit import target_name
from wavefit._preshuffled import PreshuffledWeight
from wavefit.torch.nn import widened
from wavefit.torch.nn.fp8_training import fp8_linear
from wavefit.torch.nn.quantized_linear import QuantizedLinear
from wavefit.torch.nn.shards import Part
from wavefit.torch.nn.storage import SCALINGS, EightBit, Move, Stored
from wavefit.torch.nn.weight import QuantizedWeight, stored_of
from wavefit.torch.nn.weight_module import autocasts, hidden, without_casts

_ACTIVATION_SCALE = "activation_scale"


class LinearFP8(QuantizedLinear):
    """`nn.Linear` in FP8 or int8. Its state dict is that of transformers' FineGrainedFP8.

    A new layer holds a dense weight until `quantize()`, a move to another device, or its first
    call. From then on `weight` is a QuantizedWeight, which holds the PreshuffledWeight `quantized`.
    `scaling` gives the weight one scale for the "tensor", each "row" or each 128x128 "block".
    Inputs are scaled by row or block as they come, unless `activation_scale` is set. If
    `round_inputs` is cleared they stay as they are, and each call dequantises the weight.

    A `trainable` layer keeps its dense weight, and casts it for each call, until `quantize()`.
    """

    SETTINGS = ("weight_dtype", "scaling", "trainable", "fast_accum", "round_inputs")
    _kind = EightBit
    round_inputs = True
    activation_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        weight_dtype: Any = "fp8",
        scaling: str = "row",
        trainable: bool = False,
        fast_accum: bool = False,
    ) -> None:
        name = target_name(weight_dtype, takes_int8=not trainable, subject="weight_dtype")
        super().__init__(in_features, out_features, bias, device, dtype)
        self.weight.requires_grad_(trainable)
        self.weight_dtype: torch.dtype = getattr(torch, name)
        self.scaling = one_of(SCALINGS, scaling, "scaling")
        self.trainable = trainable
        self.fast_accum = fast_accum
        self.register_buffer(_ACTIVATION_SCALE, None)

    @classmethod
    def from_quantized(
        cls,
        weight: Tensor | PreshuffledWeight,
        scale: Tensor,
        bias: Tensor | None = None,
        *,
        activation_scale: Tensor | None = None,
        fast_accum: bool = False,
    ) -> "LinearFP8":
        """A layer whose weight is `weight * scale`. It shares a PreshuffledWeight's memory."""
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}, but must have two axes")
        settings = {"activation_scale": activation_scale, "fast_accum": fast_accum}
        return cls.from_stored(EightBit.adopt(weight, scale), bias, None, **settings)

    @classmethod
    def from_stored(cls, stored: Stored, bias: Any, dtype: Any, **settings: Any) -> Self:
        layer = super().from_stored(stored, bias, dtype, **settings)
        if (static := settings.get(_ACTIVATION_SCALE)) is not None:
            layer.activation_scale = layer._as_static_scale(static, _ACTIVATION_SCALE)
        return layer

    def shard(self, part: Part) -> Self:
        local, static = super().shard(part), self.activation_scale
        local.activation_scale = None if static is None else static.clone()
        return local

    @property
    def weight_scale_inv(self) -> Tensor | None:
        return None if self.stored is None else self.stored.scale

    def forward(self, input: Tensor) -> Tensor:
        parameters = self._parameters  # quicker than Module.__getattr__
        weight: Any = parameters.get("weight")
        if type(weight) is QuantizedWeight:
            if not self.round_inputs:
                return widened.linear(stored_of(weight), input, parameters["bias"])
            static = self._buffers[_ACTIVATION_SCALE]
            y: Tensor = stored_of(weight).linear(input, static, parameters["bias"], self.fast_accum)
            return y
        if not self.trainable:
            return self._first_call(input)
        if autocasts(input):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        return fp8_linear(input, self.weight, self.bias, self.weight_dtype, self.fast_accum)

    def extra_repr(self) -> str:
        state = "trainable=True" if self.trainable else f"scaling={self.scaling}"
        state += "" if self.round_inputs else ", round_inputs=False"
        return f"{super().extra_repr()}, weight_dtype={dtype_name(self.weight_dtype)}, {state}"

    def _encode(self, dense: Tensor) -> EightBit:
        return EightBit.from_dense(dense, self.weight_dtype, self.scaling)

    def _describe_weight(self) -> None:
        self.weight_dtype, self.trainable = self.quantized.dtype, False
        if self.stored.difference_from(self.scaling):
            self.scaling = self.stored.scaling

    def _as_static_scale(self, scale: Tensor, name: str) -> Tensor:
        if scale.numel() != 1:
            raise ValueError(f"{name} has shape {list(scale.shape)}, but must have one element")
        device = scale.device if self.weight.is_meta else self._input_device
        return scale.detach().to(device, torch.float32, copy=True)

    @property
    def _input_device(self) -> torch.device:
        """FSDP may keep a shard on the CPU between calls."""
        weight: Any = self.weight
        place = weight.device_mesh.device_type if self.is_sharded else weight.device
        return torch.empty(0, device=place).device

    def _apply(self, fn: Move, recurse: bool = True) -> Self:
        with hidden(self._buffers, _ACTIVATION_SCALE):
            super()._apply(fn, recurse)
        if (static := self.activation_scale) is not None:
            self.activation_scale = without_casts(fn, static.device)(static)
        return self

    def _load_entries(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        """A state dict with an 8-bit weight also says whether the inputs have a static scale."""
        key, held = prefix + _ACTIVATION_SCALE, self.activation_scale
        if prefix + "weight_scale_inv" not in state_dict:
            kept = {} if held is None or prefix + "weight" not in state_dict else {key: held}
            super()._load_entries(kept | state_dict, prefix, local_metadata, *rest)
            return
        others = dict(state_dict)
        static = self._as_static_scale(others.pop(key), repr(key)) if key in others else None
        with hidden(self._buffers, _ACTIVATION_SCALE):
            super()._load_entries(others, prefix, local_metadata, *rest)
        if static is None:
            if held is not None and not self.is_sharded:
                self.weight.keep_for_graphs(held)  # type: ignore[attr-defined]
        elif held is not None and held.device == self._input_device:
            static = held.copy_(static.view_as(held))
        self.activation_scale = None if static is None else static.to(self._input_device)
