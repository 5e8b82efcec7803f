"""Shows autograd and compilers the plain operations, such as `wavefit.gemm`, as operators."""

from typing import Any

import torch
from torch import Tensor

from wavefit import _tracing
from wavefit._arrays import dtype_name
from wavefit._operands import require_distinct_elements
from wavefit._preshuffled import PreshuffledWeight
from wavefit._torch_arrays import TORCH, needs_operator
from wavefit._weight4bit import Weight4bit
from wavefit.torch import functional
from wavefit.torch.ops import dense, four_bit
from wavefit.torch.ops.eager import is_traced

# An operator borrows its own memory, and the others only serve measurements.
_IGNORED = ("workspace", "always_check", "extra_workgroup")
_CHOOSE_THEIR_TYPE = ("gemm", "gemm_list", "grouped_gemm", "scaled_gemm")


class _Tracer(_tracing.Tracer):
    def is_tracing(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        operands = (*args, *kwargs.values())
        if torch.compiler.is_compiling() or needs_operator(operands):
            return len(args) == 0 or _is_ours(args[0])
        return False

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The plain operations ignore autocast."""
        options = {key: value for key, value in kwargs.items() if key not in _IGNORED}
        return _outside_autocast(("cpu", "cuda"), name, args, options)

    def native(self, name: str, args: tuple[Any, ...]) -> Any:
        if name not in ("gemm", "gemm_4bit") or len(args) not in (2, 3) or is_traced(args[0]):
            return None
        if name == "gemm":
            return dense.gemm_kernel(*args)
        if not isinstance(args[1], Weight4bit) or args[1]._framework is not TORCH:
            return None
        return four_bit.gemm_kernel(args[0], *four_bit.weight_arguments(args[1]), *args[2:])


def _is_ours(operand: Any) -> bool:
    """NumPy arrays go to the library even while something compiles."""
    if isinstance(operand, (list, tuple)):
        return len(operand) > 0 and _is_ours(operand[0])
    if isinstance(operand, Weight4bit):
        return _is_ours(operand.packed)
    return isinstance(operand.data if isinstance(operand, PreshuffledWeight) else operand, Tensor)


def _outside_autocast(
    device_types: tuple[str, ...], name: str, args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if not device_types:
        return _run(name, args, options)
    if not torch.is_autocast_enabled(device_types[0]):
        return _outside_autocast(device_types[1:], name, args, options)
    with torch.autocast(device_types[0], enabled=False):
        return _outside_autocast(device_types[1:], name, args, options)


def _run(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    operation = getattr(functional, name)
    out, accumulate = options.pop("out", None), options.pop("accumulate", False)
    if out is None:
        if accumulate:
            raise ValueError("accumulate is set, but there is no out to add to")
        if name == "scaled_gemm" and options.get("out_dtype") is None:
            options["out_dtype"] = torch.bfloat16
        return operation(*args, **options)

    outs = list(out) if name == "gemm_list" else [out]
    if name in _CHOOSE_THEIR_TYPE:
        # A sum that is still to be added to, or has several types to go to, is rounded later.
        exact = accumulate or any(each.dtype != outs[0].dtype for each in outs)
        options["out_dtype"] = torch.float32 if exact or not outs else outs[0].dtype
    result = operation(*args, **options)
    values = result if name == "gemm_list" else [result]
    for each, value in zip(outs, values, strict=True):
        _require_like(each, value, any_dtype=name in _CHOOSE_THEIR_TYPE)
    for each, value in zip(outs, values, strict=True):
        each.copy_(value + each if accumulate else value)
    return outs if name == "gemm_list" else out


def _require_like(out: Tensor, value: Tensor, any_dtype: bool) -> None:
    """A copy would broadcast and cast where the library refuses."""
    TORCH.check_writable(out, "out")
    if value.requires_grad:
        raise ValueError(
            "an operand requires a gradient, but none is recorded with out; leave out away, or "
            "call this under torch.no_grad()"
        )
    require_distinct_elements(out.shape, out.stride())
    if out.shape != value.shape:
        raise ValueError(f"out has shape {list(out.shape)}, but must have {list(value.shape)}")
    if not any_dtype and out.dtype != value.dtype:
        raise TypeError(f"out is {dtype_name(out.dtype)}, but must be {dtype_name(value.dtype)}")


def install() -> None:
    _tracing.tracer = _Tracer()
