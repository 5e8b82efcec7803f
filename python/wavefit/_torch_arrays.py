"""PyTorch tensors as operands."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from wavefit import _abi, _simulation
from wavefit._arrays import Array, Framework, Placement, dtype_code

DTYPE_CODES = {getattr(torch, name): code for name, code in _abi.DTYPES.items()}
_placements: dict[torch.device, Placement] = {}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def needs_operator(operands: Iterable[Any]) -> bool:
    """Whether autograd, or a tensor subclass, must see a call on `operands`."""
    records = torch.is_grad_enabled()
    for x in operands:
        if type(x) in _PLAIN:
            if records and x.requires_grad:
                return True
        elif x is not None and (
            needs_operator(x) if type(x) in (list, tuple) else isinstance(x, torch.Tensor)
        ):
            return True
    return forward_ad._current_level >= 0


class _Torch(Framework):
    """Every eager call comes through here, so the busiest methods call few others."""

    kind = "PyTorch tensor"
    array_type = torch.Tensor

    def placement(self, array: Array, name: str) -> Placement:
        device = array.device
        known = _placements.get(device)
        if known is None:
            if device.type not in ("cpu", "cuda"):
                raise ValueError(f"{name} is on {device}, but must be on the CPU or a GPU")
            # PyTorch for ROCm calls AMD's GPUs "cuda" too.
            kind = "hip" if device.type == "cuda" and torch.version.hip else device.type
            known = Placement((_abi.DEVICE_TYPES[kind], device.index or 0), device)
            _placements[device] = known
        return known

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def describe(self, array: Array, name: str, dtype: int = 0) -> bytes:
        dtype = dtype or DTYPE_CODES.get(array.dtype) or dtype_code(array.dtype, name)
        shape = array.shape
        rank = len(shape)
        if rank > _abi.MAX_RANK:
            _abi.check_rank(shape, name)
        device = (_placements.get(array.device) or self.placement(array, name)).id
        return _abi.TENSOR[rank].pack(
            array.data_ptr(), dtype, rank, *device, *shape, *array.stride()
        )

    def is_addressable(self, array: Array) -> bool:
        # A lazily negated or conjugated view holds the bytes of its base.
        return not (array.is_neg() or array.is_conj())

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.is_contiguous() and self.is_addressable(array))

    def dense(self, array: Array, alignment: int = 16) -> Array:
        if array.is_contiguous() and not (
            array.data_ptr() % alignment or array.is_neg() or array.is_conj()
        ):
            return array
        return self.copy(array)

    def byte_strides(self, array: Array) -> Sequence[int]:
        return [step * array.itemsize for step in array.stride()]

    def check_writable(self, array: Array, name: str) -> None:
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but autograd cannot see it written")

    def require_plain(self, array: Array, name: str) -> None:
        if type(array) not in _PLAIN:
            raise TypeError(f"{name} is a {type(array).__name__}, but must be a plain tensor")
        if needs_operator((array,)):
            raise ValueError(
                f"{name} requires a gradient, but this operation has none; use torch.no_grad()"
            )

    def mark_written(self, array: Array) -> None:
        torch.autograd.graph.increment_version(array)

    def copy(self, array: Array, device: Any = None) -> Array:
        return array.detach().to(device, copy=True, memory_format=torch.contiguous_format)

    def empty(self, shape: Sequence[int], dtype: str, device: Any) -> Array:
        sizes: Any = shape or [()]
        return torch.empty(*sizes, dtype=getattr(torch, dtype), device=device)

    def empty_like(self, array: Array, shape: Sequence[int]) -> Array:
        # Sizes are parsed more quickly one by one than as a sequence.
        return array.new_empty(*shape) if shape else array.new_empty(())

    def from_values(self, values: Sequence[float], dtype: str, device: Any = None) -> Array:
        return torch.tensor(values, dtype=getattr(torch, dtype), device=device or "cpu")

    def relabel(self, array: Array, dtype: str) -> Array:
        return array.detach().reshape(-1).view(getattr(torch, dtype))[:, None]

    def stream(self, device: _abi.DeviceId) -> int:
        if device == _abi.CPU:
            return _simulation.cpu_stream()
        # The public call takes several microseconds more.
        return torch._C._cuda_getCurrentRawStream(device[1])


TORCH = _Torch()
