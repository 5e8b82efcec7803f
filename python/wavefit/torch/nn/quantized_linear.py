"""What the linear layers with frozen, quantised weights share."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from wavefit.torch.nn.shards import Part
from wavefit.torch.nn.storage import Move, Stored
from wavefit.torch.nn.weight_module import WeightModule
from wavefit.torch.nn.weight_shard import refuse_sharded


class QuantizedLinear(WeightModule, nn.Linear):
    """A new layer holds a dense weight, so that one can be loaded or copied into it.

    That is quantised by `quantize()`, by a move to another device, or by the first call. So is a
    dense weight that is assigned later.
    """

    SETTINGS: ClassVar[tuple[str, ...]]
    """The attributes that say how this kind of layer quantises and multiplies."""

    trainable = False

    def __init__(
        self, in_features: int, out_features: int, bias: bool, device: Any, dtype: Any = None
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.weight.requires_grad_(False)
        self.dense_dtype = self.weight.dtype

    @classmethod
    def empty(cls, in_features: int, out_features: int, **settings: Any) -> Self:
        """On the meta device, with no bias. It ignores the settings of other kinds of layer."""
        layer = cls(in_features, out_features, False, device="meta")
        for name in settings.keys() & cls.SETTINGS:
            setattr(layer, name, settings[name])
        return layer

    @classmethod
    def from_stored(cls, stored: Stored, bias: Any, dtype: Any, **settings: Any) -> Self:
        layer = cls.empty(*stored.shape[::-1], **settings)
        layer._adopt(stored, dtype or layer.dense_dtype)
        if bias is not None:
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        return layer

    def shard(self, part: Part) -> Self:
        """A layer with that part of the weight, and no bias."""
        k, n = (part.size, self.out_features) if part.axis else (self.in_features, part.size)
        local = self.empty(k, n, **{name: getattr(self, name) for name in self.SETTINGS})
        local.dense_dtype = self.dense_dtype
        if self.trainable:
            local.weight = part.of_parameter(self.weight)
        else:
            self.quantize()
            local._adopt(self.stored.shard(part), self.weight.dtype)
        return local

    def quantize(self) -> Any:
        """Quantises the dense weight, if that is still to do, and returns `quantized`."""
        if self.stored is None:
            dense = self.weight
            if "weight" not in self._parameters:
                raise ValueError("weight is no parameter of the layer, so it cannot be quantised")
            if dense.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "the weight is still dense, and cannot be quantised while a graph is being "
                    "captured; call quantize() first"
                )
            # A first call under inference_mode must not leave a weight that training cannot use.
            with torch.inference_mode(False):
                self._adopt(self._encode(dense.detach()), dense.dtype)
            self.dense_dtype = dense.dtype
        return self.quantized

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, as [out_features, in_features]."""
        if self.trainable:
            return self.weight.detach().to(dtype, copy=True)
        self.quantize()
        return super().dequantize(dtype)

    def reset_parameters(self) -> None:
        """A quantised layer is frozen, so it stays as it is."""
        if self.stored is None:
            super().reset_parameters()

    def _encode(self, dense: Tensor) -> Stored:
        raise NotImplementedError

    def _first_call(self, input: Tensor) -> Tensor:
        if self.is_sharded:
            refuse_sharded("a call")
        if self.weight.is_meta:
            if not input.is_meta:
                raise ValueError("the weight is on meta, but must be loaded before a call")
            return nn.functional.linear(input, self.weight.to(input.dtype))
        if torch.compiler.is_compiling():
            # A graph cannot replace a parameter. Call quantize() before compiling.
            torch.compiler.disable(self.quantize)()
        else:
            self.quantize()
        return self.forward(input)

    def _apply(self, fn: Move, recurse: bool = True) -> Self:
        source, was_meta = self.weight.device, self.weight.is_meta
        super()._apply(fn, recurse)
        weight = self.weight
        if weight.is_meta and not was_meta and self.stored is not None:  # with no bytes, it is new
            dense = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            self.weight = nn.Parameter(dense, requires_grad=False)
        elif weight.device != source and not (self.trainable or weight.is_meta or was_meta):
            self.quantize()
        return self
