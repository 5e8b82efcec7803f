"""NumPy arrays as operands, with bfloat16 and FP8 from ml_dtypes."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from wavefit import _abi, _simulation
from wavefit._arrays import Array, Framework, Placement, dtype_code


def _dtype(name: str) -> Any:
    return getattr(ml_dtypes, name, name)


class _NumPy(Framework):
    kind = "NumPy array"
    array_type = np.ndarray

    def placement(self, array: Array, name: str) -> Placement:
        return Placement(_abi.CPU, "cpu")

    def address(self, array: Array) -> int:
        return int(array.__array_interface__["data"][0])

    def describe(self, array: Array, name: str, dtype: int = 0) -> bytes:
        dtype = dtype or dtype_code(array.dtype, name)
        _abi.check_rank(array.shape, name)
        strides = [stride // array.itemsize for stride in array.strides]
        return _abi.tensor(self.address(array), dtype, _abi.CPU, array.shape, strides)

    def is_addressable(self, array: Array) -> bool:
        return not any(
            step % max(array.itemsize, 1) for step in (self.address(array), *array.strides)
        )

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def byte_strides(self, array: Array) -> Sequence[int]:
        return tuple(array.strides)

    def check_writable(self, array: Array, name: str) -> None:
        if not array.flags.writeable:
            raise ValueError(f"{name} is read-only, but must be writable")

    def mark_written(self, array: Array) -> None:
        """NumPy keeps no count of writes."""

    def copy(self, array: Array, device: Any = None) -> Array:
        return np.array(array, order="C")

    def empty(self, shape: Sequence[int], dtype: str, device: Any) -> Array:
        if str(device) != "cpu":
            raise ValueError(f"device is {device!r}, but NumPy arrays stay on the CPU")
        return np.empty(shape, _dtype(dtype))

    def empty_like(self, array: Array, shape: Sequence[int]) -> Array:
        return np.empty(shape, array.dtype)

    def from_values(self, values: Sequence[float], dtype: str, device: Any = None) -> Array:
        return np.array(values, _dtype(dtype))

    def relabel(self, array: Array, dtype: str) -> Array:
        return array.reshape(-1).view(_dtype(dtype))[:, None]

    def stream(self, device: _abi.DeviceId) -> int:
        return _simulation.cpu_stream()


NUMPY = _NumPy()
