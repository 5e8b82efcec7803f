"""The 16-bit GEMMs as operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wavefit import _gemm
from wavefit._operands import MISMATCH, linear_shape
from wavefit._torch_arrays import DTYPE_CODES
from wavefit._tracing import untraced
from wavefit.torch.ops import native
from wavefit.torch.ops.bias import bias_gradient, grouped_bias_gradient, summed_to
from wavefit.torch.ops.eager import unobserved
from wavefit.torch.ops.registry import define, fake_result, meta_of, ops

_bound_gemm = untraced(_gemm.gemm)
grouped_gemm = untraced(_gemm.grouped_gemm)
gemm_list = untraced(_gemm.gemm_list)

OPTIONS = "ScalarType? out_dtype=None, bool batch_invariant=False"


def as_rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2)


def gemm_kernel(
    a: Tensor, b: Tensor, bias: Any = None, out_dtype: Any = None, batch_invariant: bool = False
) -> Tensor:
    y = native.gemm(a, b, bias, DTYPE_CODES.get(out_dtype or a.dtype, 0), batch_invariant)
    if y is None:
        y = _bound_gemm(a, b, bias, out_dtype=out_dtype, batch_invariant=batch_invariant)
    return y


def gemm(
    a: Tensor, b: Tensor, bias: Any = None, out_dtype: Any = None, batch_invariant: bool = False
) -> Tensor:
    call = gemm_kernel if unobserved(a, b, bias) else ops.gemm.default
    y: Tensor = call(a, b, bias, out_dtype, batch_invariant)
    return y


def _gemm_fake(a: Tensor, b: Tensor, out_dtype: Any = None, **_: Any) -> Tensor:
    return fake_result(a, b.shape, _gemm.matmul_shape(a.shape, b.shape), out_dtype)


def _as_matrices(call: Any, grad: Tensor) -> Tensor:
    """Gives `grad` back the axes that vectors took from the result."""
    grad = grad.to(call.a.dtype)
    grad = grad.unsqueeze(-1) if call.b.ndim == 1 else grad
    return grad.unsqueeze(-2) if call.a.ndim == 1 else grad


def _laid_out_like(operand: Any, matmul: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    """`matmul(x, y)`. A weight that came in as `w.mT` then gets its gradient with no copy."""
    return matmul(y.mT, x.mT).mT if meta_of(operand).column_major else matmul(x, y)


def _reduced_matmul(operand: Any, shape: Sequence[int], x: Tensor, y: Tensor) -> Tensor:
    """The gradient `x @ y` of an operand of `shape`, which may have been broadcast."""
    if tuple(_gemm.matmul_shape(x.shape, y.shape)) == tuple(shape):
        return _laid_out_like(operand, gemm, x, y).reshape(operand.shape)
    return summed_to(gemm(x, y, None, torch.float32), shape).reshape(operand.shape)


def _gemm_a_gradient(call: Any, grad: Tensor) -> Tensor:
    b = call.b[:, None] if call.b.ndim == 1 else call.b
    shape = (1, *call.a.shape) if call.a.ndim == 1 else call.a.shape
    return _reduced_matmul(call.a, shape, _as_matrices(call, grad), b.mT)


def _gemm_b_gradient(call: Any, grad: Tensor) -> Tensor:
    a, grad = call.a[None] if call.a.ndim == 1 else call.a, _as_matrices(call, grad)
    if call.b.ndim <= 2:
        a, grad = as_rows(a), as_rows(grad)
    shape = (*call.b.shape, 1) if call.b.ndim == 1 else call.b.shape
    return _reduced_matmul(call.b, shape, a.mT, grad)


def _grouped_fake(a: Tensor, b: Tensor, offs: Any = None, out_dtype: Any = None, **_: Any) -> Any:
    return fake_result(a, b.shape, _gemm.grouped_shape(a.shape, b.shape, offs), out_dtype)


def linear_fake(
    a: Tensor, shape: Any, transpose: bool = True, out_dtype: Any = None, **_: Any
) -> Tensor:
    """For a weight of `shape`."""
    return fake_result(a, shape, linear_shape(a.shape, shape, transpose), out_dtype)


def experts_fake(
    a: Tensor, shape: Any, offs: Any = None, transpose: bool = True, out_dtype: Any = None, **_: Any
) -> Tensor:
    result = _gemm.grouped_shape(a.shape, _gemm.experts_shape(shape, transpose), offs)
    return fake_result(a, shape, result if len(shape) == 3 else MISMATCH, out_dtype)


def grouped_gradient(operand: Any, x: Tensor, y: Tensor, offs: Tensor | None) -> Tensor:
    """Each of the four forms has its gradients among the four."""
    return _laid_out_like(operand, lambda x, y: ops.grouped_gemm(x, y, offs), x, y)


def _list_fake(a: list[Tensor], b: list[Tensor], out_dtype: Any = None, **_: Any) -> list[Tensor]:
    if len(a) != len(b):
        raise ValueError(f"b has {len(b)} entries, but a has {len(a)}")
    return [_gemm_fake(x, y, out_dtype) for x, y in zip(a, b, strict=True)]


def _list_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    a, b, bias = inputs[:3]
    ctx.save_for_backward(*a, *b)
    ctx.bias_shapes = [addend.shape for addend in bias]


def _list_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    saved, count = ctx.saved_tensors, len(grads)
    a, b = saved[:count], saved[count:]
    narrow = [grad.to(a[0].dtype) for grad in grads]

    def matmuls(needs: list[bool], x: list[Tensor], y: list[Tensor]) -> list[Any]:
        wanted = [index for index in range(count) if needs[index]]
        pairs = [x[index] for index in wanted], [y[index] for index in wanted]
        results = iter(ops.gemm_list(*pairs, []) if wanted else ())
        return [next(results) if needed else None for needed in needs]

    needs_a, needs_b, needs_bias, *options = ctx.needs_input_grad
    biases = zip(grads, ctx.bias_shapes, needs_bias, strict=False)
    return (
        matmuls(needs_a, narrow, [y.t() for y in b]),
        matmuls(needs_b, [x.t() for x in a], narrow),
        [summed_to(grad, shape) if needed else None for grad, shape, needed in biases],
        *[None] * len(options),
    )


define(
    f"gemm(Tensor a, Tensor b, Tensor? bias=None, {OPTIONS}) -> Tensor",
    gemm_kernel,
    _gemm_fake,
    {"a": _gemm_a_gradient, "b": _gemm_b_gradient, "bias": bias_gradient},
    autocast=("a", "b"),
)
define(
    f"grouped_gemm(Tensor a, Tensor b, Tensor? offs=None, Tensor? bias=None, {OPTIONS}) -> Tensor",
    grouped_gemm,
    _grouped_fake,
    {
        "a": lambda call, g: grouped_gradient(call.a, g.to(call.a.dtype), call.b.mT, call.offs),
        "b": lambda call, g: grouped_gradient(call.b, call.a.mT, g.to(call.a.dtype), call.offs),
        "bias": grouped_bias_gradient,
    },
    autocast=("a", "b"),
)
define(
    f"gemm_list(Tensor[] a, Tensor[] b, Tensor[] bias, {OPTIONS}) -> Tensor[]",
    lambda bias, **rest: gemm_list(bias=bias or None, **rest),
    _list_fake,
    backward=(_list_backward, _list_context),
    autocast=("a", "b"),
)
