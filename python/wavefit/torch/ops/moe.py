"""The expert layer and its backward pass as operators.

Each takes a weight as five arguments: its values or codes, its other arrays, its shape, its code
and its block size. The code is empty for a plain tensor, and a type's name for a preshuffled one.
Its bias and its gate follow, as in `wavefit_experts`.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from wavefit._moe import Experts, Layer, Options
from wavefit._preshuffled import PreshuffledWeight
from wavefit._weight4bit import Weight4bit
from wavefit.torch.ops import four_bit, scaled
from wavefit.torch.ops.dense import grouped_gradient
from wavefit.torch.ops.layouts import preshuffled, unshuffle
from wavefit.torch.ops.registry import define, meta_of, ops

_ROUTING = "Tensor x, Tensor indices, Tensor weights"
_EXPERTS = ", ".join(
    f"Tensor {name}, Tensor[] {name}_arrays, SymInt[] {name}_shape, str {name}_code, "
    f"int {name}_block_size, Tensor? {name}_bias, Tensor? {name}_gate"
    for name in ("up", "down")
)
_OPTIONS = "str activation, bool interleaved, float alpha, float limit, bool batch_invariant"
_LAYER = f"{_ROUTING}, {_EXPERTS}, {_OPTIONS}"

# Positions among a layer's arguments.
_UP, _DOWN, _GATE, _OPTIONS_START = slice(3, 10), slice(10, 17), 9, 17
_WITH_GRADIENTS = 0, 2, 3, 8, 10, 15, _GATE  # in the order of wavefit_moe_gradients
_DOWN_GRADIENT = 4  # among those
_ARRAYS = 4, 11


def experts_arguments(experts: Experts) -> tuple[Any, ...]:
    weight, scale, bias, gate = experts
    scales = [] if scale is None else [scale]
    if isinstance(weight, Weight4bit):
        if scales:
            raise ValueError("a scale is given, but only FP8 and int8 values take one")
        packed, *arrays, shape, code, block_size = four_bit.weight_arguments(weight)
        return packed, [x for x in arrays if x is not None], shape, code, block_size, bias, gate
    if isinstance(weight, PreshuffledWeight):
        return weight.data, scales, weight.shape, weight._dtype, 0, bias, gate
    return weight, scales, weight.shape, "", 0, bias, gate


def _experts(arguments: Sequence[Any]) -> Experts:
    data, arrays, shape, code, block_size, bias, gate = arguments
    if block_size > 0:
        rest = [*arrays, *[None] * (len(four_bit.ARRAYS) - 1 - len(arrays))]
        return Experts(four_bit.weight_of(data, *rest, shape, code, block_size), None, bias, gate)
    weight = preshuffled(data, shape, getattr(torch, code)) if code else data
    return Experts(weight, arrays[0] if arrays else None, bias, gate)


def for_target(x: Tensor, experts: Experts) -> Experts:
    if experts.scale is None or isinstance(experts.weight, Weight4bit):
        return experts
    weight, _, scale = scaled.for_target(x, experts.weight, None, experts.scale)
    return Experts(weight, scale, experts.bias, experts.gate)


def _plain(x: Tensor, experts: Experts) -> Experts:
    """As the backward pass takes them."""
    weight, scale, bias, gate = experts
    if scale is not None and not isinstance(weight, Weight4bit):
        weight = ops.dequantize_8bit(*scaled.weight_arguments(weight), scale, x.dtype)
    return Experts(
        unshuffle(weight) if isinstance(weight, PreshuffledWeight) else weight, None, bias, gate
    )


def _layer(arguments: Sequence[Any], prepare: Any) -> Layer:
    x, indices, weights = arguments[:3]
    up, down = (prepare(x, _experts(arguments[own])) for own in (_UP, _DOWN))
    return Layer(x, indices, weights, up, down, Options(*arguments[_OPTIONS_START:]))


def _empty_saved(
    x: Tensor, indices: Tensor, up_shape: Sequence[int], gate: Tensor | None, saves: bool
) -> Tensor:
    if len(up_shape) != 3:
        raise ValueError(f"up has shape {list(up_shape)}, but must have three axes")
    return x.new_empty((indices.numel() if saves else 0, up_shape[1] * (1 if gate is None else 2)))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    *layer, saves = arguments
    saved = _empty_saved(layer[0], layer[1], layer[_UP][2], layer[_GATE], saves)
    return _layer(layer, for_target).forward(saved if saves else None), saved


def _forward_fake(
    x: Tensor, indices: Tensor, up_shape: Any, up_gate: Tensor | None, saves: bool, **_: Any
) -> Any:
    return x.new_empty(x.shape), _empty_saved(x, indices, up_shape, up_gate, saves)


def _defers_down(x: Tensor, wanted: Sequence[bool]) -> bool:
    """A grouped GEMM takes no fp32."""
    return wanted[_DOWN_GRADIENT] and x.dtype != torch.float32


def _empty_results(layer: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor | None]:
    """A weight's gradient is laid out like the weight, so that autograd need not copy it.

    If down's is left for later, the operands of its GEMM come last.
    """
    defers = _defers_down(layer[0], wanted)

    def empty(order: int, like: Tensor) -> Tensor | None:
        if not wanted[order] or (defers and order == _DOWN_GRADIENT):
            return None
        if like.ndim == 3 and meta_of(like).column_major:
            return like.new_empty(like.mT.shape).mT
        return like.new_empty(like.shape, dtype=torch.float32 if order % 2 else None)

    gradients = [empty(order, layer[at]) for order, at in enumerate(_WITH_GRADIENTS)]
    if not defers:
        return [*gradients, None, None, None]
    x, indices, (experts, *lengths) = layer[0], layer[1], layer[_DOWN][2]
    rows = (x.new_empty((indices.numel(), length)) for length in lengths)
    return [*gradients, *rows, x.new_empty((experts,), dtype=torch.int32)]


def _backward(grad: Tensor, saved: Tensor, wanted: Sequence[bool], *layer: Any) -> list[Tensor]:
    results = _empty_results(layer, wanted)
    _layer(layer, _plain).backward(saved, grad, results)
    return [each for each in results if each is not None]


def _backward_fake(grad: Tensor, saved: Tensor, wanted: Any, **layer: Any) -> list[Tensor]:
    return [each for each in _empty_results(list(layer.values()), wanted) if each is not None]


def _keep(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    layer = list(inputs[:-1])
    ctx.tensors = [at for at, each in enumerate(layer) if isinstance(each, Tensor)]
    ctx.up_arrays = len(layer[_ARRAYS[0]])
    arrays = [*layer[_ARRAYS[0]], *layer[_ARRAYS[1]]]
    ctx.save_for_backward(output[1], *(layer[at] for at in ctx.tensors), *arrays)
    ctx.layer = [None if at in (*ctx.tensors, *_ARRAYS) else x for at, x in enumerate(layer)]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    saved, *tensors = ctx.saved_tensors
    layer, arrays = list(ctx.layer), tensors[len(ctx.tensors) :]
    for at, tensor in zip(ctx.tensors, tensors, strict=False):
        layer[at] = tensor
    layer[_ARRAYS[0]], layer[_ARRAYS[1]] = arrays[: ctx.up_arrays], arrays[ctx.up_arrays :]
    if any(array.requires_grad for array in arrays):
        raise ValueError("a scale requires a gradient, but moe has none for it")
    wanted = [bool(ctx.needs_input_grad[at]) for at in _WITH_GRADIENTS]
    if any(wanted[i] and layer[_WITH_GRADIENTS[i]].itemsize == 1 for i in (2, 4)):
        raise ValueError("a weight requires a gradient, but only one of 16 bits can have it")
    results: list[Any] = [[None] * len(x) if at in _ARRAYS else None for at, x in enumerate(layer)]
    if grad is None:
        return *results, None
    found = ops.moe_backward(grad, saved, wanted, *layer)
    if _defers_down(layer[0], wanted):
        # Memory peaks once both weights have their gradients, so all else goes first.
        del saved
        ctx.maybe_clear_saved_tensors()
        *found, outputs, inputs, offs = found
        down = grouped_gradient(layer[_DOWN.start], outputs.mT, inputs, offs)
        found.insert(sum(wanted[:_DOWN_GRADIENT]), down)
    for at, gradient in zip(compress(_WITH_GRADIENTS, wanted), found, strict=True):
        results[at] = gradient.to(layer[at].dtype)
    return *results, None


def _no_second_derivative(*_: Any) -> None:
    raise NotImplementedError("wavefit's moe has no second derivative, but routed_experts has")


define(
    f"moe({_LAYER}, bool saves) -> (Tensor, Tensor)",
    _forward,
    _forward_fake,
    backward=(_gradients, _keep),
    autocast=("x", "up", "up_gate", "down"),
    positional=True,
)
define(
    f"moe_backward(Tensor grad, Tensor saved, bool[] wanted, {_LAYER}) -> Tensor[]",
    _backward,
    _backward_fake,
    backward=(_no_second_derivative, lambda ctx, inputs, output: None),
    positional=True,
)
