"""Makes a rank's layers from the pieces that were recorded for them."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wavefit._plain_weight import PlainWeight
from wavefit.formats.base import Shape, Weight
from wavefit.formats.matrices import can_stack, stack
from wavefit.integrations.vllm.checkpoint import Reader
from wavefit.integrations.vllm.layers import Device, ExpertLayer, JoinedLinear, is_dense
from wavefit.integrations.vllm.recorder import Piece, Region
from wavefit.torch.nn.recipe import Recipe
from wavefit.torch.nn.shards import take_rows


def linear_layer(
    reader: Reader, pieces: Sequence[Piece], dtype: torch.dtype, device: Device
) -> JoinedLinear | Tensor:
    """Its dense weight, if no piece of that is quantised."""

    def weight_of(piece: Piece) -> Weight:
        weight = reader.part(piece) if isinstance(piece, Region) else Weight(piece)
        if not is_dense(weight):
            return weight
        dense = weight.quantized.to(device, dtype)
        return _quantized(dense, None if isinstance(piece, Region) else reader.linear_recipe)

    weights, columns = zip(*((weight_of(x), _columns(reader, x)) for x in pieces), strict=True)
    if all(map(is_dense, weights)):
        return torch.cat([weight.quantized for weight in weights])
    if len(pieces) > 1 and any(each is not None for each in columns):
        raise ValueError("its weights have act-order, and cannot be both joined and cut along K")
    rounds = reader.rounds_inputs(_stored(reader, pieces))
    return JoinedLinear(weights, device, round_inputs=rounds, columns=columns[0])


def expert_layer(
    reader: Reader,
    pieces: tuple[Sequence[Piece], Sequence[Piece]],
    like: tuple[Tensor, Tensor],
    device: Device,
    **options: Any,
) -> ExpertLayer:
    """The `pieces` of up and of down would fill dense weights `like` these."""
    every = [*pieces[0], *pieces[1]]
    stored = _stored(reader, every)
    shapes = tuple(like[0].shape), tuple(like[1].shape)
    if len(stored) == len(every):
        regions = stored[: len(pieces[0])], stored[len(pieces[0]) :]
        if both := _stacks(reader, regions, shapes, options.get("up_bias") is not None):
            rounds = reader.rounds_inputs(stored)
            return ExpertLayer(both[0], both[1], device, round_inputs=rounds, **options)
    if stored:
        warnings.warn(
            f"the experts beside {stored[0].key!r} differ in format, so they cannot be stacked, "
            "and are loaded in full precision",
            stacklevel=1,
        )
    recipe = None if any(isinstance(x, Region) for x in every) else reader.experts_recipe
    recipe = recipe and recipe.for_depths(*shapes[1][1:])
    up, down = (
        _quantized(_dense(reader, x, y, device), recipe) for x, y in zip(pieces, like, strict=True)
    )
    return ExpertLayer(up, down, device, **options)


def _stacks(
    reader: Reader, regions: Sequence[Sequence[Region]], shapes: Sequence[Shape], has_bias: bool
) -> list[Weight] | None:
    """Up and down, or None if their matrices differ in format."""
    whole = list(filter(None, map(reader.whole_experts, regions, shapes)))
    if len(whole) == len(regions):
        return whole
    parts = _parts(reader, regions[0], regions[1], has_bias)
    if not all(map(can_stack, parts)):
        return None
    return [stack(dict(enumerate(x)), shape) for x, shape in zip(parts, shapes, strict=True)]


def _parts(
    reader: Reader, up: Sequence[Region], down: Sequence[Region], has_bias: bool
) -> tuple[list[Weight], list[Weight]]:
    """Where down is cut in its act-order, gate and up give the rows that those columns take."""
    downs, orders = zip(*((reader.part(x), reader.columns(x)) for x in down), strict=True)
    ups = []
    for index, region in enumerate(up):
        rows = orders[index * len(down) // len(up)]
        if rows is None:
            ups.append(reader.part(region))
            continue
        whole = reader.matrix(region).quantized
        if has_bias or not isinstance(whole, PlainWeight) or len(region.rows) != len(rows):
            raise ValueError(
                f"{region.key!r} cannot follow the act-order of its down projection, so its "
                "experts cannot be cut; use --enable-expert-parallel"
            )
        first = region.rows.start - down[0].columns.start  # after gate, if they are one matrix
        ups.append(Weight(take_rows(whole, first + rows)))
    return ups, list(downs)


def _dense(reader: Reader, pieces: Sequence[Piece], like: Tensor, device: Device) -> Tensor:
    dense, start = torch.empty(like.shape, dtype=like.dtype, device=device), 0
    for piece in pieces:
        piece = reader.dense(piece) if isinstance(piece, Region) else piece
        dense.flatten(0, 1)[start : start + len(piece)] = piece
        start += len(piece)
    return dense


def _quantized(dense: Tensor, recipe: Recipe | None) -> Weight:
    if recipe is None:
        return Weight(dense)
    stored = recipe.quantized(dense.contiguous())
    return Weight(stored.quantized, stored.scale)


def _columns(reader: Reader, piece: Piece) -> Tensor | None:
    return reader.columns(piece) if isinstance(piece, Region) else None


def _stored(reader: Reader, pieces: Sequence[Piece]) -> list[Region]:
    """Those that the checkpoint has quantised."""
    return [x for x in pieces if isinstance(x, Region) and x.key in reader.formats]
