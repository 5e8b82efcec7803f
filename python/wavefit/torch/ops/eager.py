"""Calls an operator's kernel itself where nothing has to see the operator.

An operator's autocast rule, autograd formula and kernel are each a call from the dispatcher back
into Python, and together they take several times as long as the kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from wavefit._torch_arrays import TORCH, needs_operator
from wavefit.torch.ops.registry import Gradient, TensorMeta, autocast_to, define

Linear = Callable[[Tensor, tuple[Any, ...], Tensor | None, tuple[Any, ...]], Tensor]
"""Takes an operator's arguments as `a`, those between it and `bias`, `bias`, and all the rest."""

_PLAIN = (Tensor, torch.nn.Parameter, type(None))
_dispatch_modes = torch._C._len_torch_dispatch_stack
_autocasts = torch._C._is_any_autocast_enabled
_jit_trace = torch._C._get_tracing_state
_transforms = torch._C._are_functorch_transforms_active
_records = torch.is_grad_enabled


def is_traced(a: Any) -> bool:
    """Whether a compiler, a mode, a transform or the subclass of `a` needs to see a call."""
    if is_compiling() or type(a) is not Tensor:
        return True
    return bool(a.is_meta or _dispatch_modes() or _jit_trace() or _transforms())


def unobserved(*operands: Any) -> bool:
    """Whether none of those, nor autocast or autograd, needs to see a call."""
    return not (is_traced(operands[0]) or _autocasts() or needs_operator(operands))


def define_linear(
    schema: str,
    kernel: Callable[..., Tensor],
    fake: Callable[..., Any],
    gradients: Mapping[str, Gradient],
    autocast: Sequence[str],
) -> Linear:
    """`define`, for a layer's GEMM.

    With a frozen weight, the function that it returns applies autocast and records gradients
    itself, by the same rules.
    """
    operator = define(schema, kernel, fake, gradients, autocast=autocast, positional=True)
    formals = operator._schema.arguments[1:]
    names = [formal.name for formal in formals]
    count = names.index("bias")
    saved = [i for i in range(count) if "Tensor" in str(formals[i].type)]
    others = [i for i in range(count) if i not in saved]
    tensors_of, others_of = itemgetter(*saved), itemgetter(*others)
    kept = [names[i] for i in (*saved, *others, *range(count + 1, len(names)))]
    casts_weight = names[0] in autocast

    def forward(ctx: Any, a: Tensor, bias: Any, weight: Any, options: Any) -> Tensor:
        ctx.save_for_backward(*tensors_of(weight))
        ctx.given = a.shape, a.dtype, bias is None or bias.shape, others_of(weight), options
        return kernel(a, *weight, bias, *options)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shape, dtype, bias_shape, described, options = ctx.given
        call = SimpleNamespace(
            a=TensorMeta(shape, dtype, len(shape), column_major=False),
            bias=SimpleNamespace(shape=bias_shape),
            **dict(zip(kept, (*ctx.saved_tensors, *described, *options), strict=True)),
        )
        needs_a, needs_bias, _, _ = ctx.needs_input_grad
        grad_a = gradients["a"](call, grad) if needs_a else None
        return grad_a, gradients["bias"](call, grad) if needs_bias else None, None, None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(f"wavefit_{operator._opname}", (torch.autograd.Function,), methods)
    # Function.apply's own Python serves only the transforms, which get the operator.
    base: Any = super(torch.autograd.Function, function)
    record: Callable[..., Tensor] = base.apply

    def linear(a: Tensor, weight: tuple[Any, ...], bias: Any, options: tuple[Any, ...]) -> Tensor:
        if is_traced(a) or type(bias) not in _PLAIN or needs_operator(tensors_of(weight)):
            if bias is not None:
                TORCH.require(bias, "bias")
            y: Tensor = operator(a, *weight, bias, *options)
            return y
        if _autocasts() and torch.is_autocast_enabled(device := "cuda" if a.is_cuda else "cpu"):
            a = autocast_to(device, a)
            weight = (autocast_to(device, weight[0]), *weight[1:]) if casts_weight else weight
        if _records() and (a.requires_grad or (bias is not None and bias.requires_grad)):
            return record(a, bias, weight, options)
        return kernel(a, *weight, bias, *options)

    return linear
