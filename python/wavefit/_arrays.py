"""One interface over the array types that operations take."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from wavefit import _abi

Array: TypeAlias = Any
"""A torch.Tensor or a numpy.ndarray. Naming them here would import PyTorch."""

_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "fp32": "float32",
    "f32": "float32",
    "fp8": "float8_e4m3fn",
    **{name.removeprefix("float8_"): name for name in _abi.FP8_DTYPES},
}


def dtype_name(dtype: object) -> str:
    """Such as "bfloat16", from a dtype of either framework or a short name such as "bf16"."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def float_dtype_name(dtype: object, subject: str) -> str:
    name = dtype_name(dtype)
    if name not in _abi.FLOAT_DTYPES:
        raise TypeError(f"{subject} is {name}, but must be bfloat16, float16 or float32")
    return name


def dtype_code(dtype: object, subject: str) -> int:
    return _abi.DTYPES.get(dtype_name(dtype)) or _abi.DTYPES[float_dtype_name(dtype, subject)]


class Placement(NamedTuple):
    """Where an array's memory is, in the library's terms and in the framework's."""

    id: _abi.DeviceId
    device: Any


class Framework(ABC):
    kind: str
    """What messages call its arrays."""

    array_type: type

    def require(self, array: Array, name: str) -> None:
        if not isinstance(array, self.array_type):
            kind = type(array).__name__
            raise TypeError(f"{name} is a {kind}, but must be a {self.kind} like the rest")

    @abstractmethod
    def placement(self, array: Array, name: str) -> Placement: ...

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def byte_strides(self, array: Array) -> Sequence[int]: ...

    def footprint(self, array: Array) -> range:
        """The addresses from its first byte to its last."""
        if 0 in array.shape:
            return range(0)
        steps = zip(array.shape, self.byte_strides(array), strict=True)
        reaches, start = [(size - 1) * step for size, step in steps], self.address(array)
        below = sum(reach for reach in reaches if reach < 0)
        return range(start + below, start + sum(reaches) - below + array.itemsize)

    @abstractmethod
    def describe(self, array: Array, name: str, dtype: int = 0) -> bytes:
        """The array as a wavefit_tensor, under its own dtype unless another is given."""

    def describe_bits(self, array: Array, name: str) -> bytes:
        """The same for an array of any type, whose elements will only be moved."""
        if array.itemsize not in _abi.OPAQUE_DTYPES or getattr(array.dtype, "hasobject", False):
            kind = dtype_name(array.dtype)
            raise TypeError(f"{name} is {kind}, but must have plain elements of 1, 2, 4 or 8 bytes")
        return self.describe(array, name, _abi.OPAQUE_DTYPES[array.itemsize])

    @abstractmethod
    def is_addressable(self, array: Array) -> bool:
        """Whether its address and strides, in whole elements, lead to its values."""

    @abstractmethod
    def is_contiguous(self, array: Array) -> bool: ...

    @abstractmethod
    def check_writable(self, array: Array, name: str) -> None: ...

    def require_plain(self, array: Array, name: str) -> None:  # noqa: B027
        """For an operation that autograd and tensor subclasses cannot follow."""

    @abstractmethod
    def mark_written(self, array: Array) -> None: ...

    @abstractmethod
    def copy(self, array: Array, device: Any = None) -> Array:
        """A contiguous copy in fresh memory."""

    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str, device: Any) -> Array: ...

    @abstractmethod
    def empty_like(self, array: Array, shape: Sequence[int]) -> Array: ...

    @abstractmethod
    def from_values(self, values: Sequence[float], dtype: str, device: Any = None) -> Array: ...

    @abstractmethod
    def relabel(self, array: Array, dtype: str) -> Array:
        """The same contiguous bytes, as a column of another dtype."""

    @abstractmethod
    def stream(self, device: _abi.DeviceId) -> int: ...

    def dense(self, array: Array, alignment: int = 16) -> Array:
        """The array if it is contiguous and aligned, else a copy that is."""
        if self.is_contiguous(array) and self.address(array) % alignment == 0:
            return array
        return self.copy(array)
