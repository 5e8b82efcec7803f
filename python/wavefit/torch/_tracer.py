"""Shows PyTorch's compiler the plain operations, such as `wavefit.gemm`, as operators."""

from typing import Any

import torch
from torch import Tensor

from wavefit import _tracing
from wavefit._frameworks import dtype_name
from wavefit._preshuffled import PreshuffledWeight
from wavefit._weight4bit import Weight4bit
from wavefit.torch import functional

# A compiled graph plans its own memory, and the others only serve measurements.
_IGNORED = ("workspace", "always_check", "extra_workgroup")
_CHOOSE_THEIR_TYPE = ("gemm", "gemm_list", "grouped_gemm", "scaled_gemm")


class _Tracer(_tracing.Tracer):
    def is_tracing(self, args: tuple[Any, ...]) -> bool:
        return torch.compiler.is_compiling() and (len(args) == 0 or _is_ours(args[0]))

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As when they run eagerly, the operations record no gradient and ignore autocast."""
        options = {key: value for key, value in kwargs.items() if key not in _IGNORED}
        with torch.no_grad():
            return _outside_autocast(("cpu", "cuda"), name, args, options)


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
    for index, value in enumerate(result if name == "gemm_list" else [result]):
        _require_like(outs[index], value, any_dtype=name in _CHOOSE_THEIR_TYPE)
        outs[index].copy_(value + outs[index] if accumulate else value)
    return outs if name == "gemm_list" else out


def _require_like(out: Tensor, value: Tensor, any_dtype: bool) -> None:
    """A copy would broadcast and cast where the library refuses."""
    if out.shape != value.shape:
        raise ValueError(f"out has shape {list(out.shape)}, but must have {list(value.shape)}")
    if not any_dtype and out.dtype != value.dtype:
        raise TypeError(f"out is {dtype_name(out.dtype)}, but must be {dtype_name(value.dtype)}")


def install() -> None:
    _tracing.tracer = _Tracer()
