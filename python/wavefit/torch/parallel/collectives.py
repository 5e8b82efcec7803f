"""Collectives with gradients."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wavefit.torch.nn.shards import Part


def _summed(x: Tensor, group: Any, dtype: torch.dtype) -> Tensor:
    total = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _joined(x: Tensor, group: Any, part: Part) -> Tensor:
    """Padded on the way, as not every back end gathers unequal sizes."""
    padded = nn.functional.pad(x, (0, max(part.sizes) - part.size)).contiguous()
    parts = [torch.empty_like(padded) for _ in part.sizes]
    dist.all_gather(parts, padded, group=group)
    return torch.cat([parts[rank][..., :size] for rank, size in enumerate(part.sizes)], -1)


def _own(x: Tensor, part: Part) -> Tensor:
    return x.narrow(-1, part.start, part.size).clone(memory_format=torch.contiguous_format)


class Share(torch.autograd.Function):
    """Marks a value that all processes hold and use, so that their gradients add up."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, dtype: torch.dtype) -> Tensor:
        ctx.group, ctx.dtype = group, dtype
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _summed(grad, ctx.group, ctx.dtype).to(grad.dtype), None, None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, dtype: torch.dtype) -> Tensor:
        ctx.dtype = x.dtype
        return _summed(x, group, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return grad.to(ctx.dtype), None, None


class Join(torch.autograd.Function):
    """Along the last axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, part: Part) -> Tensor:
        ctx.part = part
        return _joined(x, group, part)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _own(grad, ctx.part), None, None


class Split(torch.autograd.Function):
    """Along the last axis."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, part: Part) -> Tensor:
        ctx.group, ctx.part = group, part
        return _own(x, part)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _joined(grad, ctx.group, ctx.part), None, None


def exchanged(rows: Tensor, group: Any, sent: list[int], received: list[int]) -> Tensor:
    """Sends `sent[r]` of the rows to each process r in turn, which sends `received[r]`."""
    result = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any, sent: list[int], received: list[int]) -> Tensor:
        ctx.way_back = group, received, sent
        return exchanged(rows, group, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return exchanged(grad, *ctx.way_back), None, None, None
