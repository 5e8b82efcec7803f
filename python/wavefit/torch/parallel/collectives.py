"""Collectives with gradients. Each takes a tensor, the process group and one more argument."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wavefit.torch.nn.shards import Part

Collective = Callable[[Tensor, Any, Any], Tensor]


def _identity(x: Tensor, group: Any, dtype: torch.dtype) -> Tensor:
    return x.view_as(x)


def _all_reduce(x: Tensor, group: Any, dtype: torch.dtype) -> Tensor:
    total = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _all_gather(x: Tensor, group: Any, part: Part) -> Tensor:
    """Along the last axis. It pads on the way, as not every back end gathers unequal sizes."""
    padded = nn.functional.pad(x, (0, max(part.sizes) - part.size)).contiguous()
    parts = [torch.empty_like(padded) for _ in part.sizes]
    dist.all_gather(parts, padded, group=group)
    return torch.cat([parts[rank][..., :size] for rank, size in enumerate(part.sizes)], -1)


def _scatter(x: Tensor, group: Any, part: Part) -> Tensor:
    return x.narrow(-1, part.start, part.size).clone(memory_format=torch.contiguous_format)


def _all_to_all(rows: Tensor, group: Any, counts: tuple[list[int], list[int]]) -> Tensor:
    """`counts` are the rows to send to each rank, and those to receive from each."""
    sent, received = counts
    result = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result


def _with_gradient(collective: Collective, adjoint: Collective) -> Any:
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, group: Any, argument: Any) -> Tensor:
            ctx.group, ctx.argument, ctx.dtype = group, argument, x.dtype
            return collective(x, group, argument)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
            return adjoint(grad, ctx.group, ctx.argument).to(ctx.dtype), None, None

    return Function


Replicate = _with_gradient(_identity, _all_reduce)
"""Marks a value that all ranks hold and use, so that their gradients add up."""
AllReduce = _with_gradient(_all_reduce, _identity)
AllGather = _with_gradient(_all_gather, _scatter)
Scatter = _with_gradient(_scatter, _all_gather)
AllToAll = _with_gradient(_all_to_all, lambda x, group, n: _all_to_all(x, group, n[::-1]))
