"""Linear layers that share an input, in as few launches as their weights allow.

They hold their layers weakly, so an idle step keeps no replaced weight alive.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wavefit._decoder import merged_gemm_4bit, swiglu
from wavefit._eight_bit import quantize_8bit
from wavefit._four_bit import gemm_4bit
from wavefit._gemm import gemm
from wavefit._preshuffled import CELL_ROWS, PreshuffledWeight
from wavefit._scaled import scaled_gemm
from wavefit.torch.nn.linear4bit import Linear4bit
from wavefit.torch.nn.linear_fp8 import LinearFP8
from wavefit.torch.nn.linear_packed import LinearPacked

Input = Any
"""[batch, K], or with `quantize` set, that in 8 bits and its rows' scales."""

# The inputs of these weights have the weight's type.
_EIGHT_BIT = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8)


class Projections:
    """Calls each layer as a module, which suits any."""

    quantize: torch.dtype | None = None

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = [weakref.proxy(layer) for layer in layers]

    def copies(self) -> list[tuple[Tensor, Tensor]]:
        """Its own tensors, each with the layer's tensor that it must equal during a call."""
        return []

    def __call__(self, x: Input) -> Sequence[Tensor]:
        return [layer(x[:, None])[:, 0] for layer in self.layers]

    def add_to(self, residual: Tensor, x: Input) -> None:
        residual += self(x)[0]

    def swiglu(self, x: Input, down: "Projections") -> Input:
        gate, up = self(x)
        return swiglu(gate, up, quantize=down.quantize)

    def as_input(self, x: Tensor) -> Input:
        return x if self.quantize is None else quantize_8bit(x, self.quantize)

    def _split(self, y: Tensor) -> Sequence[Tensor]:
        return y.split_with_sizes([layer.out_features for layer in self.layers], -1)


class _Dense(Projections):
    def __call__(self, x: Input) -> Sequence[Tensor]:
        return [gemm(x, layer.weight.T, layer.bias) for layer in self.layers]


class _FourBit(Projections):
    @staticmethod
    def suits(layers: Sequence[Any], dtype: torch.dtype) -> bool:
        return all(
            type(layer) in (Linear4bit, LinearPacked)
            and layer.stored is not None
            and layer.stored.layout == layers[0].stored.layout
            and (layer.compute_dtype or layer.dense_dtype) is dtype
            for layer in layers
        )

    def _merged(self, x: Tensor, activation: str | None = None) -> Tensor:
        weights = [layer.quantized for layer in self.layers]
        biases = [layer.bias for layer in self.layers]
        y: Tensor = merged_gemm_4bit(x, weights, biases, activation=activation)
        return y

    def __call__(self, x: Input) -> Sequence[Tensor]:
        return self._split(self._merged(x))

    def add_to(self, residual: Tensor, x: Input) -> None:
        (layer,) = self.layers
        gemm_4bit(x, layer.quantized, layer.bias, out=residual, accumulate=True)

    def swiglu(self, x: Input, down: Projections) -> Input:
        return down.as_input(self._merged(x, "swiglu"))


class _EightBit(Projections):
    """The layers' bytes lie one after another, and are read as one weight."""

    @staticmethod
    def suits(layers: Sequence[Any]) -> bool:
        first = layers[0]
        return all(
            type(layer) is LinearFP8
            and layer.stored is not None
            and layer.weight_dtype in _EIGHT_BIT
            and layer.stored.scaling != "block"
            and layer.stored._fnuz is None
            and layer.round_inputs
            and layer.activation_scale is None
            and (layer.weight_dtype, layer.fast_accum) == (first.weight_dtype, first.fast_accum)
            and (layer.bias is None) == (first.bias is None)
            and (layer is layers[-1] or layer.out_features % CELL_ROWS == 0)
            for layer in layers
        )

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        super().__init__(layers)
        first, rows = layers[0], sum(layer.out_features for layer in layers)
        self.quantize, self._dtype = first.weight_dtype, dtype
        self._scale = first.stored.scale.new_empty(rows, 1)
        self._bias = None if first.bias is None else first.bias.new_empty(rows)

    @property
    def _bytes(self) -> Tensor:
        data: Tensor = self.layers[0].quantized.data
        return data.as_strided([sum(layer.quantized.nbytes for layer in self.layers)], [1])

    def copies(self) -> list[tuple[Tensor, Tensor]]:
        sizes = [layer.out_features for layer in self.layers]
        scales = [layer.stored.scale.view(-1, 1) for layer in self.layers]
        pairs = list(zip(self._scale.split(sizes), scales, strict=True))
        if self._bias is not None:
            pairs += zip(self._bias.split(sizes), (x.bias for x in self.layers), strict=True)
        return pairs

    def _multiply(self, x: Input, **options: Any) -> Tensor:
        first = self.layers[0]
        shape = len(self._scale), first.in_features
        weight = PreshuffledWeight(self._bytes, shape, first.quantized._dtype)
        operands = x[0], weight, x[1], self._scale, self._bias
        y: Tensor = scaled_gemm(*operands, fast_accum=first.fast_accum, **options)
        return y

    def __call__(self, x: Input) -> Sequence[Tensor]:
        return self._split(self._multiply(x, out_dtype=self._dtype))

    def add_to(self, residual: Tensor, x: Input) -> None:
        self._multiply(x, out=residual, accumulate=True)


def _are_adjacent(layers: Sequence[Any]) -> bool:
    return all(
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.data_ptr() + a.nbytes == b.data_ptr()
        for a, b in itertools.pairwise(layer.quantized.data for layer in layers)
    )


def make_adjacent(layers: Sequence[Any]) -> None:
    """Moves the bytes of 8-bit layers into one buffer, of which each then holds a view."""
    if _EightBit.suits(layers) and not _are_adjacent(layers):
        parts = [layer.quantized.data for layer in layers]
        views = torch.cat(parts).split([len(part) for part in parts])
        for layer, view in zip(layers, views, strict=True):
            stored = layer.stored
            layer.weight._hold(stored.of(stored.form, stored.tensors | {"packed": view}))


def projections(layers: Sequence[Any], dtype: torch.dtype) -> Projections:
    """For inputs of `dtype`."""
    biases = [getattr(layer, "bias", None) for layer in layers]
    if all(bias is None or bias.dtype is dtype for bias in biases):
        if _FourBit.suits(layers, dtype):
            return _FourBit(layers)
        if _EightBit.suits(layers) and _are_adjacent(layers):
            return _EightBit(layers, dtype)
    return Projections(layers)


def head(layer: Any, dtype: torch.dtype) -> Projections:
    """PyTorch's GEMM could not start before the last norm has ended."""
    if type(layer) is nn.Linear and layer.weight.dtype is dtype and dtype.itemsize == 2:
        return _Dense([layer])
    return projections([layer], dtype)
