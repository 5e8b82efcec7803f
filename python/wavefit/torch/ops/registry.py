"""Defines an operator with its kernel, fake kernel, gradients and autocast rule."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from wavefit._arrays import dtype_name
from wavefit._operands import MISMATCH

ops = torch.ops.wavefit

Gradient = Callable[[Any, Tensor], Tensor]
"""From a call's arguments, as attributes, and the result's gradient."""

_library = torch.library.Library("wavefit", "DEF")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


class TensorMeta(NamedTuple):
    """What gradients know of an operand whose values they do not need."""

    shape: Sequence[int]
    dtype: torch.dtype
    ndim: int
    column_major: bool


def meta_of(tensor: Tensor | TensorMeta) -> TensorMeta:
    if isinstance(tensor, TensorMeta):
        return tensor
    column_major = tensor.ndim > 1 and tensor.stride(-2) == 1 and tensor.stride(-1) != 1
    return TensorMeta(tensor.shape, tensor.dtype, tensor.ndim, column_major)


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    gradients: Mapping[str, Gradient] | None = None,
    *,
    backward: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
    autocast: Sequence[str] = (),
    positional: bool = False,
) -> Any:
    """`kernel` and `fake` get keyword arguments, less any at the end that have their defaults.

    A `positional` kernel gets them in order instead, which saves a layer's call a microsecond.
    `gradients` has a formula for each argument in which the operator is linear.
    `backward` is instead a backward function and its `setup_context`. With neither, results
    never require a gradient. `autocast` names the arguments that take autocast's type.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(ops, name).default
    arguments = [argument.name for argument in operator._schema.arguments]
    kernel = kernel if positional else _by_name(kernel, arguments)
    if gradients or backward:
        kernel = _refusing_tangents(name, kernel)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, _by_name(fake, arguments), lib=_library)
    if gradients:
        backward = _linear_backward(name, arguments, gradients)
    if backward:
        torch.library.register_autograd(
            operator, backward[0], setup_context=backward[1], lib=_library
        )
    else:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    if autocast:
        positions = [arguments.index(argument) for argument in autocast]
        for device_type, key in _AUTOCAST_KEYS.items():
            _library.impl(name, _autocasting(operator, positions, device_type), key)
    return operator


def autocast_to(device_type: str, value: Any) -> Any:
    """A tensor, or a list of them, as autocast gives it to a GEMM."""
    if value is None:
        return None
    if isinstance(value, list):
        return [autocast_to(device_type, item) for item in value]
    dtype = torch.get_autocast_dtype(device_type)
    return value.to(dtype) if value.dtype is not dtype and value.dtype in _FLOATS else value


def torch_dtype(dtype: Any) -> torch.dtype:
    """From any spelling that the operations take."""
    found = dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtype_name(dtype), None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}, but must name a type")
    return found


def fake_result(a: Tensor, b: Sequence[int], shape: Sequence[int], dtype: Any) -> Tensor:
    """Fake kernels have no library to refuse their operands."""
    if shape is MISMATCH:
        raise ValueError(f"operands of shapes {list(a.shape)} and {list(b)} do not fit together")
    return a.new_empty(shape, dtype=dtype)


def require_on(device: torch.device, tensor: Tensor, name: str, dtype: torch.dtype | None) -> None:
    """The library sees only the address and size of a weight's arrays."""
    if dtype is not None and tensor.dtype is not dtype:
        raise TypeError(f"{name} is {dtype_name(tensor.dtype)}, but must be {dtype_name(dtype)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the rest of the weight is on {device}")


def _by_name(function: Callable[..., Any], arguments: Sequence[str]) -> Callable[..., Any]:
    return lambda *args: function(**dict(zip(arguments, args, strict=False)))


def _refusing_tangents(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch would drop them without a word."""

    def checked(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            raise NotImplementedError(f"wavefit's {name} has no derivative in forward mode")
        return kernel(*args)

    return checked


def _linear_backward(
    name: str, arguments: Sequence[str], gradients: Mapping[str, Gradient]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        given = dict(zip(arguments, inputs, strict=True))
        tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
        wanted = {key for key, value in tensors.items() if value.requires_grad} - {"bias"}
        # A factor's values serve only the other's gradient, so a frozen weight keeps no input.
        ctx.kept = [
            key for key in tensors if key != "bias" and (key not in gradients or wanted - {key})
        ]
        ctx.save_for_backward(*(tensors[key] for key in ctx.kept))
        ctx.given = given | {key: meta_of(value) for key, value in tensors.items()}

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call = SimpleNamespace(**ctx.given | dict(zip(ctx.kept, ctx.saved_tensors, strict=True)))
        # The dispatcher drops trailing arguments that have their defaults.
        needs = dict(zip(arguments, ctx.needs_input_grad, strict=False))
        for key, needed in needs.items():
            if needed and key not in gradients:
                raise ValueError(f"{key} requires a gradient, but {name} has none for it")
        return tuple(gradients[key](call, grad) if needs[key] else None for key in needs)

    return backward, setup_context


def _autocasting(operator: Any, positions: Sequence[int], device_type: str) -> Callable[..., Any]:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _AUTOCAST_KEYS[device_type]))

    def kernel(*args: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(keys):
            cast = [
                autocast_to(device_type, x) if i in positions else x for i, x in enumerate(args)
            ]
            return operator(*cast)

    return kernel
