"""A linear layer that multiplies in 8 bits."""

from typing import Any

import torch
from torch import Tensor, nn

from wavefit._eight_bit import quantize_8bit, scales_shape, target_name
from wavefit._frameworks import dtype_name
from wavefit._preshuffled import PreshuffledWeight, preshuffle, unshuffle
from wavefit.torch._fp8_training import fp8_linear
from wavefit.torch._ops.scales import scaling_of
from wavefit.torch._quantized_linear import Move, QuantizedLinear, as_parameter, autocasts
from wavefit.torch.functional import dequantize_8bit, scaled_gemm

_SCALINGS = {"tensor": "tensor", "row": "row", "block": "128x128"}
_SCALE, _ACTIVATION_SCALE = "weight_scale_inv", "activation_scale"


def check_scaling(scaling: str) -> str:
    if scaling not in tuple(_SCALINGS):
        raise ValueError(f"scaling is {scaling!r}, but must be 'tensor', 'row' or 'block'")
    return scaling


class LinearFP8(QuantizedLinear[PreshuffledWeight]):
    """`nn.Linear` in FP8 or int8. Its state dict is that of transformers' FineGrainedFP8.

    A new layer holds a dense weight until `quantize()`, a move to another device, or its first
    call. From then on `quantized` is a frozen PreshuffledWeight, and `weight` is its bytes.
    `scaling` gives the weight one scale for the "tensor", each "row" or each 128x128 "block".
    Inputs are scaled by row or block as they come, unless `activation_scale` is set.

    A `trainable` layer keeps its dense weight, and casts it for each call, until `quantize()`.
    """

    _scale_names = (_SCALE, _ACTIVATION_SCALE)
    weight_scale_inv: Tensor | None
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
        self.scaling = check_scaling(scaling)
        self.trainable = trainable
        self.fast_accum = fast_accum
        for buffer in self._scale_names:
            self.register_buffer(buffer, None)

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
        layer = cls(weight.shape[1], weight.shape[0], False, "meta", fast_accum=fast_accum)
        layer._take(weight, scale, activation_scale, ("weight", "scale", _ACTIVATION_SCALE))
        layer.bias = as_parameter(bias)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        q, bias = self.quantized, self._parameters["bias"]  # quicker than Module.__getattr__
        if q is not None:
            scales = self._buffers[_ACTIVATION_SCALE], self._buffers[_SCALE]
            return scaled_gemm(input, q, *scales, bias, fast_accum=self.fast_accum)
        if not self.trainable:
            return self._first_call(input)
        if autocasts(input):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        return fp8_linear(input, self.weight, bias, self.weight_dtype, self.fast_accum)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, as [out_features, in_features]."""
        if self.trainable:
            return self.weight.detach().to(dtype, copy=True)
        q = self.quantize()
        assert self.weight_scale_inv is not None
        return dequantize_8bit(q, self.weight_scale_inv, dtype=dtype or self.dense_dtype)

    def extra_repr(self) -> str:
        state = "trainable=True" if self.trainable else f"scaling={self.scaling}"
        return f"{super().extra_repr()}, weight_dtype={dtype_name(self.weight_dtype)}, {state}"

    def _encode(self, dense: Tensor) -> None:
        w8, scale = quantize_8bit(dense, self.weight_dtype, scaling=_SCALINGS[self.scaling])
        # FineGrainedFP8 has a scalar here.
        self.weight_scale_inv = scale.reshape(()) if self.scaling == "tensor" else scale
        self._adopt(preshuffle(w8))

    def _adopt(self, q: PreshuffledWeight) -> None:
        self.weight = nn.Parameter(q.data, requires_grad=False)
        self.quantized, self.weight_dtype, self.trainable = q, q.dtype, False

    def _mapped(self, q: PreshuffledWeight, move: Move) -> PreshuffledWeight:
        data = move(q.data)
        return q if data is q.data else PreshuffledWeight(data, q.shape, q._dtype)

    def _quantizes_on_move(self) -> bool:
        return not self.trainable

    def _take(
        self,
        weight: Tensor | PreshuffledWeight,
        scale: Tensor,
        activation_scale: Tensor | None,
        names: tuple[str, ...],
        device: torch.device | None = None,
    ) -> None:
        """Checks everything, and then adopts it: as it is, or as a copy on `device`."""
        shape = self.out_features, self.in_features
        if tuple(weight.shape) != shape:
            found = list(weight.shape)
            raise ValueError(f"{names[0]} has shape {found}, but the layer's is {list(shape)}")
        target_name(weight.dtype, takes_int8=True, subject=names[0])
        scaling = scaling_of(scale, shape, names[1])
        if not scale.is_floating_point():
            raise TypeError(f"{names[1]} is {dtype_name(scale.dtype)}, but must be a float type")
        if activation_scale is not None and activation_scale.numel() != 1:
            found = list(activation_scale.shape)
            raise ValueError(f"{names[2]} has shape {found}, but must have one element")

        def placed(x: Tensor) -> Tensor:
            return x.detach().to(device or weight.device, torch.float32, copy=device is not None)

        q = weight if isinstance(weight, PreshuffledWeight) else preshuffle(weight.to(device))
        self.weight_scale_inv = placed(scale).contiguous()
        self.activation_scale = None if activation_scale is None else placed(activation_scale)
        if scale.shape != scales_shape(shape, _SCALINGS[self.scaling]):  # which a small one may fit
            self.scaling = scaling
        self._adopt(q)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.quantized is not None:
            destination[prefix + "weight"] = unshuffle(self.quantized)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        keys = [prefix + name for name in ("weight", *self._scale_names)]
        weight, scale, activation_scale = (state_dict.get(key) for key in keys)
        names = tuple(map(repr, keys))
        if weight is not None and (weight.itemsize == 1 or scale is not None):
            if scale is None:
                raise ValueError(f"{names[1]} is missing from the checkpoint")
            assign = local_metadata.get("assign_to_params_buffers") or self.weight.is_meta
            device = None if assign else self.weight.device
            self._take(weight, scale, activation_scale, names, device)
        elif weight is not None and self.quantized is not None:
            if weight.shape != self.quantized.shape:
                found, shape = list(weight.shape), list(self.quantized.shape)
                raise ValueError(f"{names[0]} has shape {found}, but the layer's is {shape}")
            self._encode(weight.detach().to(self.weight.device))
        else:
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)
            return
        # The base class then finds a weight and scales that it has nothing to do about.
        held = self.weight, self.weight_scale_inv, self.activation_scale
        own = {key: x for key, x in zip(keys, held, strict=True) if x is not None}
        super()._load_from_state_dict(state_dict | own, prefix, local_metadata, *rest)
