"""Takes tokens to their experts and back. It needs no transformers, and never waits for the device.

Between the GEMMs, time goes to moving rows. So there is one sort; rows move only by gathers,
forward and backward, which also makes the sums deterministic; and routing weights multiply the
narrow activations, not the output. Skipped slots need no mask, as grouped GEMMs write zeros
past their last offset.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Projection = Callable[[Tensor, Tensor], Tensor]


def _gather(rows: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
    """Row t is `rows[places[t]]`, summed in fp32 if those are several."""
    if places.ndim == 1:
        return rows.to(dtype).index_select(0, places)
    if torch.compiler.is_compiling():
        # Written out, it is one pointwise kernel with wide loads, and not a strided reduction.
        total = rows.index_select(0, places[:, 0]).float()
        for slot in range(1, places.shape[1]):
            total = total + rows.index_select(0, places[:, slot]).float()
        # PyTorch 2.11 loses the gradient of a Function whose last step returns its operand.
        return total if total.dtype is dtype else total.to(dtype)
    gathered = rows.index_select(0, places.flatten()).view(*places.shape, rows.shape[1])
    return gathered.sum(1, dtype=torch.promote_types(rows.dtype, dtype)).to(dtype)


class _Gather(torch.autograd.Function):
    """The gradient is the `inverse` gather. Autograd's own would be an atomic scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, inverse: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.dtype = x.dtype
        return _gather(x, places, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return _gather(grad, ctx.saved_tensors[0], ctx.dtype), None, None, None


class Routing(NamedTuple):
    """The T * k slots of T tokens as rows in the order of their experts, with skipped ones last."""

    experts: Tensor  # [T * k]: each row's expert, or the count of experts if it is skipped
    slots: Tensor  # [T * k]: each row's slot
    tokens: Tensor  # [T * k]: each row's token
    places: Tensor  # [T, k]: each slot's row
    offs: Tensor  # [E], int32: where each expert's rows end

    def permute(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """[T, H] as [T * k, H]."""
        rows: Tensor = _Gather.apply(x, self.tokens, self.places, dtype)
        return rows

    def permute_weights(self, weights: Tensor) -> Tensor:
        """[T, k] as [T * k, 1]."""
        column: Tensor = _Gather.apply(
            weights.reshape(-1, 1), self.slots, self.places.view(-1, 1), weights.dtype
        )
        return column

    def unpermute(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """[T * k, H] as each token's sum. Skipped rows must be zero."""
        sums: Tensor = _Gather.apply(rows, self.places, self.tokens, dtype)
        return sums


def route(indices: Tensor, count: int) -> Routing:
    """Sorts `indices` of [T, k]. Those outside [0, count) are skipped."""
    keys = (indices.flatten().clamp(-1, count) % (count + 1)).int()
    experts, slots = torch.sort(keys, stable=True)
    rows = torch.arange(slots.shape[0], device=slots.device)
    places = torch.empty_like(slots).scatter_(0, slots, rows).view(indices.shape)
    every = torch.arange(count, dtype=torch.int32, device=slots.device)
    offs = torch.searchsorted(experts, every, right=True, out_int32=True)
    return Routing(experts, slots, slots // indices.shape[1], places, offs)


def by_halves(
    grouped: Callable[..., Tensor], rows: Tensor, offs: Tensor, bias: Tensor | None
) -> Tensor:
    """A grouped GEMM in which each expert has two matrices, whose results lie side by side."""
    count = rows.shape[0]
    index = torch.arange(2 * count, dtype=torch.int32, device=rows.device)
    bounds = torch.cat([offs.new_zeros(1), offs, offs.new_full((1,), count)])
    experts = torch.searchsorted(offs, index[:count], right=True)
    # Each expert's rows come twice in a row.
    places = (torch.stack([bounds[experts], bounds[experts + 1]], 1) + index[:count, None]).long()
    slots = torch.empty_like(places.view(-1)).scatter_(0, places.view(-1), index.long())
    doubled = _Gather.apply(rows, slots // 2, places, rows.dtype)
    ends = torch.stack([bounds[:-2] + offs, 2 * offs], 1).flatten()
    y = grouped(doubled, ends, None if bias is None else bias.reshape(ends.shape[0], -1))
    halves: Tensor = _Gather.apply(y, places.view(-1), slots, y.dtype)
    return halves.view(count, 2 * y.shape[1])


def routed_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    count: int,
    up: Projection,
    activation: Callable[[Tensor], Tensor],
    down: Projection,
    *,
    dtype: torch.dtype | None = None,
    down_is_linear: bool = True,
    norm: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """For each token of `x`, the sum of its experts' `down(activation(up(x)))` times `weights`.

    `x` is [T, H], and `indices` and `weights` are [T, k]. An index outside [0, count) is skipped.
    `up` and `down` are grouped GEMMs, `(rows, offs) -> rows`, whose operands are of `dtype` or
    else that of `x`. If `down` adds a bias, clear `down_is_linear`. `norm(rows, experts)` follows
    `down`. The result has the type of `x`.
    """
    _check(x, indices, weights)
    dtype = dtype or x.dtype
    routing = route(indices, count)
    factors = routing.permute_weights(weights)
    hidden = activation(up(routing.permute(x, dtype), routing.offs))
    if down_is_linear and norm is None:
        return routing.unpermute(down((hidden * factors).to(dtype), routing.offs), x.dtype)

    rows = down(hidden.to(dtype), routing.offs)
    if norm is not None:
        rows = norm(rows, routing.experts.clamp(max=count - 1).long())
    # The weight of a skipped slot may be anything, and a norm need not keep its zeros.
    factors = factors.masked_fill((routing.experts == count)[:, None], 0)
    return routing.unpermute(rows * factors, x.dtype)


def _check(x: Tensor, indices: Tensor, weights: Tensor) -> None:
    if x.ndim != 2:
        raise ValueError(f"the hidden states have shape {list(x.shape)}, but must be [T, H]")
    if indices.ndim != 2 or indices.shape[0] != x.shape[0] or indices.shape[1] == 0:
        raise ValueError(
            f"the experts' indices have shape {list(indices.shape)}, but must be "
            f"[{x.shape[0]}, k], with k at least 1"
        )
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"the experts' indices are {indices.dtype}, but must be int32 or int64")
    if weights.shape != indices.shape:
        raise ValueError(
            f"the routing weights have shape {list(weights.shape)}, but the indices have "
            f"{list(indices.shape)}"
        )
