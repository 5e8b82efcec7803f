"""A weight in the order that matrix units read."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from wavefit import _abi
from wavefit._arrays import Array, dtype_name
from wavefit._checkpoints import entry, read_state, require_fields, write_state
from wavefit._frameworks import StoredWeight, framework_of
from wavefit._library import check, lib
from wavefit._operands import Call
from wavefit._tracing import traceable

LAYOUT_VERSION = 1
CELL_ROWS = 16
_AITER_DEPTH_MULTIPLE = 32
_DATA_SUFFIX, _STATE_SUFFIX = ".preshuffled", ".preshuffled_state"
_DTYPES = [name for name in _abi.DTYPES if name != "float32"]


class PreshuffledWeight(StoredWeight):
    """[N, K] or [G, N, K], from `preshuffle`, `from_state_dict` or `from_aiter`."""

    layout_version = LAYOUT_VERSION

    def __init__(self, data: Array, shape: Sequence[int], dtype: str) -> None:
        self._data = data
        self._shape = tuple(shape)
        self._dtype = dtype
        self._described = (-1, b"")

    @classmethod
    def from_aiter(cls, shuffled: Array) -> "PreshuffledWeight":
        """Adopts what AITER's `shuffle_weight` gives with the layout (16, 16), with no copy."""
        framework = framework_of(shuffled, "shuffled")
        shape, dtype = tuple(shuffled.shape), checked_dtype(shuffled.dtype, "shuffled")
        _stored_bytes(shape, dtype)  # refuses a shape that no weight has
        if shape[-2] % CELL_ROWS or shape[-1] % _AITER_DEPTH_MULTIPLE:
            raise ValueError(
                f"shuffled has shape {list(shape)}, but AITER's layout needs N to be a multiple "
                f"of {CELL_ROWS} and K of {_AITER_DEPTH_MULTIPLE}"
            )
        return cls(framework.relabel(framework.dense(shuffled), "uint8").reshape(-1), shape, dtype)

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Array], key: str) -> "PreshuffledWeight":
        """Adopts the entries that `state_dict` gave, without copying them if they are aligned.

        Raises ValueError, naming the entry, if one is missing or disagrees with the other.
        """
        data_key, state_key = key + _DATA_SUFFIX, key + _STATE_SUFFIX
        data = entry(tensors, data_key)
        framework = framework_of(data, repr(data_key))
        shape, dtype, needed = read_state(tensors, state_key, framework, _parse_state)
        if dtype_name(data.dtype) != "uint8" or data.nbytes != needed:
            raise ValueError(
                f"{data_key!r} has {data.nbytes} bytes of {dtype_name(data.dtype)}, but needs "
                f"{needed} of uint8 for the shape {shape} in {state_key!r}"
            )
        return cls(framework.dense(data).reshape(-1), shape, dtype)

    def state_dict(self, key: str) -> dict[str, Array]:
        """Two uint8 entries that safetensors can save. One shares this weight's memory.

        Neither is named `key` itself, so no other program takes the bytes for a plain weight.
        """
        state = {"layout_version": LAYOUT_VERSION, "dtype": self._dtype, "shape": self._shape}
        text = write_state(state, self._framework)
        return {key + _DATA_SUFFIX: self._data, key + _STATE_SUFFIX: text}

    @property
    def shape(self) -> tuple[int, ...]:
        """Without the padding."""
        return self._shape

    @property
    def dtype(self) -> Any:
        return self._named_dtype(self._dtype)

    @property
    def data(self) -> Array:
        """The stored bytes, as a vector of uint8."""
        return self._data

    @property
    def nbytes(self) -> int:
        return int(self._data.nbytes)

    def __repr__(self) -> str:
        return (
            f"PreshuffledWeight(shape={self._shape}, dtype={self._dtype}, "
            f"layout_version={LAYOUT_VERSION}, device={str(self.device)!r})"
        )

    def _mapped(self, function: Callable[[Array], Array]) -> "PreshuffledWeight":
        return PreshuffledWeight(function(self._data), self._shape, self._dtype)

    def _bytes(self) -> Array:
        return self._data

    def _describe(self) -> bytes:
        """The weight as a wavefit_scaled_weight."""
        # share_memory_() and its like move a tensor's memory in place.
        address = self._framework.address(self._data)
        if address != self._described[0]:
            logical = _logical(self._shape, self._dtype, address, self._placement.id)
            self._described = address, _abi.scaled_weight(logical, self.nbytes, LAYOUT_VERSION)
        return self._described[1]


@traceable
def preshuffle(w: Array) -> PreshuffledWeight:
    """Reorders [N, K] or [G, N, K] of an FP8 type, int8, bfloat16 or float16 for `scaled_gemm`."""
    call = Call(framework_of(w, "w"))
    placement = call.framework.placement(w, "w")
    dtype = checked_dtype(w.dtype, "w")
    data = call.framework.empty((_stored_bytes(w.shape, dtype),), "uint8", placement.device)
    weight = PreshuffledWeight(data, w.shape, dtype)
    options = _abi.stream_options(call.framework.stream(placement.id))
    check(lib.wavefit_preshuffle(call.read(w, "w"), weight._describe(), options))
    return weight


@traceable
def unshuffle(weight: PreshuffledWeight) -> Array:
    """The contiguous tensor that `weight` was made from."""
    if not isinstance(weight, PreshuffledWeight):
        raise TypeError(f"weight is a {type(weight).__name__}, but must be a PreshuffledWeight")
    framework = weight._framework
    out = framework.empty(weight.shape, weight._dtype, weight.device)
    options = _abi.stream_options(framework.stream(weight._placement.id))
    check(lib.wavefit_unshuffle(weight._describe(), framework.describe(out, "out"), options))
    return out


def _logical(
    shape: Sequence[int], dtype: str, address: int = 0, device: _abi.DeviceId = _abi.CPU
) -> bytes:
    _abi.check_rank(shape, "the weight")
    return _abi.tensor(address, _abi.DTYPES[dtype], device, shape, [0] * len(shape))


def _stored_bytes(shape: Sequence[int], dtype: str) -> int:
    needed = ctypes.c_size_t()
    check(lib.wavefit_preshuffled_bytes(_logical(shape, dtype), needed))
    return needed.value


def pitch_multiple() -> int:
    """The bytes to a multiple of which rows are padded."""
    return _stored_bytes((CELL_ROWS, 1), "int8") // CELL_ROWS


def checked_dtype(dtype: object, subject: str) -> str:
    name = dtype_name(dtype)
    if name not in _DTYPES:
        raise TypeError(f"{subject} is {name}, but must be an FP8 type, int8, bfloat16 or float16")
    return name


def _parse_state(fields: dict[str, Any]) -> tuple[list[int], str, int]:
    """The shape, the dtype, and the bytes that they need."""
    version = fields.get("layout_version", LAYOUT_VERSION)
    if type(version) is not int or version != LAYOUT_VERSION:
        raise ValueError(f"layout_version is {version!r}, but this wavefit reads {LAYOUT_VERSION}")
    require_fields(fields, {"layout_version", "dtype", "shape"})
    shape, dtype = fields["shape"], fields["dtype"]
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}, but must be one of {', '.join(_DTYPES)}")
    if not isinstance(shape, list) or not all(type(s) is int and 0 <= s < 2**63 for s in shape):
        raise ValueError(f"shape is {shape!r}, but must be a list of sizes")
    return shape, dtype, _stored_bytes(shape, dtype)
