"""Linear layers whose weights are sharded over a process group."""

from typing import Any

import torch
from torch import Tensor, nn

from wavefit._arrays import float_dtype_name
from wavefit.torch.nn.quantized_linear import QuantizedLinear
from wavefit.torch.nn.recipe import LINEARS
from wavefit.torch.nn.shards import Part
from wavefit.torch.parallel.collectives import AllGather, AllReduce, Replicate, Scatter
from wavefit.torch.parallel.sharded import Sharded, even_sizes, rank_and_size


def _shard(layer: nn.Linear, part: Part) -> nn.Linear:
    """A layer of the same kind, with that part of the weight and no bias."""
    if isinstance(layer, QuantizedLinear):
        return layer.shard(part)
    weight = part.of_parameter(layer.weight)
    local = nn.Linear(weight.shape[1], weight.shape[0], False, "meta")
    local.weight = weight
    return local


class _ParallelLinear(Sharded):
    """`local` is this process's part of the layer, and `sizes` has every process's width."""

    def __init__(
        self, layer: nn.Linear, axis: int, group: Any, multiple: int, reduce_dtype: torch.dtype
    ) -> None:
        super().__init__()
        if type(layer) not in (nn.Linear, *LINEARS):
            kind = type(layer).__name__
            raise TypeError(f"layer is a {kind}, but must be an nn.Linear or one of wavefit's")
        float_dtype_name(reduce_dtype, "reduce_dtype")
        rank, count = rank_and_size(group)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.group, self.reduce_dtype, self.training = group, reduce_dtype, layer.training
        name = ("out_features", "in_features")[axis]
        self.sizes = even_sizes(getattr(layer, name), count, multiple, name)
        self._part = Part(axis, self.sizes, rank)
        self.local = _shard(layer, self._part).train(layer.training)

    def extra_repr(self) -> str:
        return f"sizes={self.sizes}"


class ColumnParallelLinear(_ParallelLinear):
    """Keeps this process's share of the outputs of `layer`, which all processes must give alike.

    All take the same input. Each returns its own outputs, or with `gather_output` all of them.
    Shares are as equal as cuts at multiples of `multiple` allow. The input's gradient is summed
    in `reduce_dtype`.
    """

    def __init__(
        self,
        layer: nn.Linear,
        group: Any = None,
        *,
        gather_output: bool = False,
        multiple: int = 1,
        reduce_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(layer, 0, group, multiple, reduce_dtype)
        self.gather_output = gather_output
        if layer.bias is not None:
            self.local.bias = self._part.of_parameter(layer.bias)

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() and input.requires_grad:
            input = Replicate.apply(input, self.group, self.reduce_dtype)
        y: Tensor = self.local(input)
        return AllGather.apply(y, self.group, self._part) if self.gather_output else y


class RowParallelLinear(_ParallelLinear):
    """Keeps this process's share of the inputs of `layer`, which all processes must give alike.

    Each takes its own inputs, as a `ColumnParallelLinear` with the same `multiple` gives them, or
    with `split_input` all of them. All return the whole result, summed in `reduce_dtype`.
    """

    def __init__(
        self,
        layer: nn.Linear,
        group: Any = None,
        *,
        split_input: bool = False,
        multiple: int = 1,
        reduce_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(layer, 1, group, multiple, reduce_dtype)
        self.split_input = split_input
        bias = layer.bias
        self.bias = (
            None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
        )

    def forward(self, input: Tensor) -> Tensor:
        if self.split_input:
            if input.shape[-1] != self.in_features:
                raise ValueError(
                    f"input has shape {list(input.shape)}, but must end in {self.in_features}"
                )
            input = Scatter.apply(input, self.group, self._part)
        partial = self.local(input)
        y: Tensor = AllReduce.apply(partial, self.group, self.reduce_dtype)
        return (y if self.bias is None else y + self.bias).to(partial.dtype)
