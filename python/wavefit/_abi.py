"""The constants and structs of wavefit.h.

Structs that the library only reads are packed into bytes, which is several times quicker than
filling in a ctypes.Structure.
"""

import ctypes
import struct
from collections.abc import Sequence

MAX_RANK = 8

INVALID_VALUE, INVALID_TYPE, SHORT_WORKSPACE, UNAVAILABLE = 1, 2, 3, 4

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}
FLOAT_DTYPES = {"bfloat16": 1, "float16": 2, "float32": 3}
FP8_DTYPES = {"float8_e4m3fn": 4, "float8_e5m2": 5, "float8_e4m3fnuz": 6, "float8_e5m2fnuz": 7}
DTYPES = FLOAT_DTYPES | FP8_DTYPES | {"int8": 8}
OPAQUE_DTYPES = {1: 9, 2: 10, 4: 11, 8: 12}
"""By the element's bytes."""
INT32 = 13
INDEX_DTYPES = {"int32": INT32, "int64": 14}
RAGGED_AXES = {"m": 1, "n": 2, "k": 3, None: 0}
SCALINGS = {"tensor": 1, "row": 2, "1x128": 3, "128x128": 4}
ACTIVATIONS = {None: 0, "swiglu": 1}
EXPERT_ACTIVATIONS = {"swiglu": 1, "geglu": 2, "geglu_tanh": 3, "clamped_swiglu": 4, "relu2": 5}
CODES = {"nf4": 1, "fp4": 2, "int4": 3, "int8": 4, "mxfp4": 5, "nvfp4": 6}
TUNING_CELLS = (
    *("arch", "units", "op", "dtype", "shape", "tile", "detail"),
    *("kernel", "settings", "microseconds", "default_microseconds", "source"),
)

DeviceId = tuple[int, int]
"""A device's type and index."""

CPU: DeviceId = (DEVICE_TYPES["cpu"], 0)


def _axes(rank: int) -> str:
    return f"{rank}q{8 * (MAX_RANK - rank)}x"


_RANKS = range(MAX_RANK + 1)
TENSOR = [struct.Struct(f"=Q4i{_axes(rank)}{_axes(rank)}") for rank in _RANKS]
_WEIGHT_4BIT = [struct.Struct(f"=Q6i{_axes(rank)}10Q3i4x") for rank in _RANKS]
_PROBLEM = [struct.Struct(f"=2Q2i{_axes(rank)}8i2Q8i") for rank in _RANKS]
_SCALED_WEIGHT = struct.Struct(f"=Q{TENSOR[0].size}sQi4x")
_PLAIN_WEIGHT = struct.Struct("=6Qi4x")
_STREAM_OPTIONS = struct.Struct("=2Q")
_WORKSPACE_OPTIONS = [struct.Struct(f"=4Q{flags}i{flags % 2 * 4}x") for flags in range(5)]
_TRANSPOSE_OPTIONS = struct.Struct("=2Q2i")
_ATTENTION_OPTIONS = struct.Struct("=11Q2fi4x")
_MOE_OPTIONS = struct.Struct("=4Q2i2fi4x")

ADDRESS_BYTES = 8
"""At the start of a tensor."""
NO_TENSOR = bytes(TENSOR[0].size)


def check_rank(shape: Sequence[int], name: str) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"{name} has rank {len(shape)}, but the limit is {MAX_RANK}")


def tensor(
    address: int, dtype: int, device: DeviceId, shape: Sequence[int], strides: Sequence[int]
) -> bytes:
    return TENSOR[len(shape)].pack(address, dtype, len(shape), *device, *shape, *strides)


def weight_4bit(
    code: str,
    block_size: int,
    device: DeviceId,
    shape: Sequence[int],
    buffers: Sequence[tuple[int, int]],
    packed: Sequence[int] = (0, 0, 0),
) -> bytes:
    """`buffers` are the addresses and sizes of two arrays, or of five if the weight is nested."""
    layout = _WEIGHT_4BIT[len(shape)]
    words = [word for buffer in buffers for word in buffer]
    header = (layout.size, CODES[code], block_size, len(buffers) > 2, len(shape))
    return layout.pack(*header, *device, *shape, *words, *[0] * (10 - len(words)), *packed)


def plain_weight(tensors: Sequence[int | None], nibbles: bool) -> bytes:
    return _PLAIN_WEIGHT.pack(_PLAIN_WEIGHT.size, *(at or 0 for at in tensors), nibbles)


def scaled_weight(logical: bytes, stored_bytes: int, layout: int) -> bytes:
    return _SCALED_WEIGHT.pack(_SCALED_WEIGHT.size, logical, stored_bytes, layout)


def problem(op: int, dtype: int, shape: Sequence[int], *details: int) -> bytes:
    layout = _PROBLEM[len(shape)]
    return layout.pack(layout.size, op, dtype, len(shape), *shape, *details)


def stream_options(stream: int) -> bytes:
    return _STREAM_OPTIONS.pack(_STREAM_OPTIONS.size, stream)


def workspace_options(stream: int, workspace: tuple[int, int], flags: Sequence[int] = ()) -> bytes:
    """Any operation's options that are a stream, a buffer and then integers."""
    layout = _WORKSPACE_OPTIONS[len(flags)]
    return layout.pack(layout.size, stream, *workspace, *flags)


def attention_options(stream: int, workspace: tuple[int, int], fields: Sequence[float]) -> bytes:
    return _ATTENTION_OPTIONS.pack(_ATTENTION_OPTIONS.size, stream, *workspace, *fields)


def moe_options(stream: int, workspace: tuple[int, int], fields: Sequence[float]) -> bytes:
    return _MOE_OPTIONS.pack(_MOE_OPTIONS.size, stream, *workspace, *fields)


def address_of(packed: bytes | None) -> int:
    """Valid for as long as the caller keeps `packed`."""
    return 0 if packed is None else ctypes.cast(ctypes.c_char_p(packed), ctypes.c_void_p).value or 0


def pointers(packed: Sequence[bytes | None]) -> bytes:
    """A struct that has its size, and then only pointers."""
    return struct.pack(f"={len(packed) + 1}Q", 8 * len(packed) + 8, *map(address_of, packed))


def transpose_options(stream: int, bits: int, low_nibble_first: bool) -> bytes:
    return _TRANSPOSE_OPTIONS.pack(_TRANSPOSE_OPTIONS.size, stream, bits, low_nibble_first)


def switch(value: bool | None) -> int:
    """On, off, or left to the library."""
    return 0 if value is None else (1 if value else -1)


class Device(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int32), ("index", ctypes.c_int32))


class Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t))


class DeviceInfo(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("arch", ctypes.c_char_p),
        ("compute_units", ctypes.c_int64),
        ("shared_bytes", ctypes.c_int64),
    )


class Parameter(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("value", ctypes.c_int64))


class Plan(ctypes.Structure):
    _fields_ = (
        ("arch", ctypes.c_char_p),
        ("kernel", ctypes.c_char_p),
        ("workgroups", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("shared_bytes", ctypes.c_int64),
        ("workspace_bytes", ctypes.c_int64),
        ("parameters", ctypes.POINTER(Parameter)),
        ("parameter_count", ctypes.c_size_t),
        ("reasons", ctypes.POINTER(ctypes.c_char_p)),
        ("reason_count", ctypes.c_size_t),
    )


class TuningRow(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in (*TUNING_CELLS, "place")),
        ("estimate", ctypes.c_double),
    )


class TuningTable(ctypes.Structure):
    _fields_ = (
        ("rows", ctypes.POINTER(TuningRow)),
        ("row_count", ctypes.c_size_t),
        ("warnings", ctypes.POINTER(ctypes.c_char_p)),
        ("warning_count", ctypes.c_size_t),
    )


class Report(ctypes.Structure):
    _fields_ = (
        ("kernels", ctypes.POINTER(ctypes.c_char_p)),
        ("kernel_count", ctypes.c_size_t),
        ("workgroups", ctypes.c_int64),
        ("idle_workgroups", ctypes.c_int64),
        ("idle_lanes", ctypes.c_int64),
        ("bank_conflicts", ctypes.c_int64),
        ("guarded_accesses", ctypes.c_int64),
        ("instructions", ctypes.POINTER(Parameter)),
        ("instruction_count", ctypes.c_size_t),
    )
