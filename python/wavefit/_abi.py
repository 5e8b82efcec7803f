"""The constants and structs of wavefit.h.

Structs that the library only reads are packed into bytes, which is several times quicker than
filling in a ctypes.Structure.
"""

import ctypes
import struct
from collections.abc import Sequence

MAX_RANK = 8

INVALID_VALUE, INVALID_TYPE, SHORT_WORKSPACE, UNAVAILABLE = 1, 2, 3, 4

DEVICE_TYPES = {"cpu": 1, "cuda": 2}
DTYPES = {"bfloat16": 1, "float16": 2, "float32": 3}
CODES = {"nf4": 1, "fp4": 2}

DeviceId = tuple[int, int]
"""A device's type and index."""

CPU: DeviceId = (DEVICE_TYPES["cpu"], 0)


def _axes(rank: int) -> str:
    return f"{rank}q{8 * (MAX_RANK - rank)}x"


_RANKS = range(MAX_RANK + 1)
_TENSOR = [struct.Struct(f"=Q4i{_axes(rank)}{_axes(rank)}") for rank in _RANKS]
_WEIGHT_4BIT = [struct.Struct(f"=Q6i{_axes(rank)}10Q") for rank in _RANKS]
_PROBLEM = [struct.Struct(f"=2Q2i{_axes(rank)}4i") for rank in _RANKS]
_DEQUANTIZE_OPTIONS = struct.Struct("=2Q")
_QUANTIZE_OPTIONS = struct.Struct("=4Q")
_GEMM_4BIT_OPTIONS = struct.Struct("=4Q2i")


def check_rank(shape: Sequence[int], name: str) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"{name} has rank {len(shape)}, but the limit is {MAX_RANK}")


def tensor(
    address: int, dtype: int, device: DeviceId, shape: Sequence[int], strides: Sequence[int]
) -> bytes:
    return _TENSOR[len(shape)].pack(address, dtype, len(shape), *device, *shape, *strides)


def weight_4bit(
    code: str,
    block_size: int,
    device: DeviceId,
    shape: Sequence[int],
    buffers: Sequence[tuple[int, int]],
) -> bytes:
    """`buffers` are the addresses and sizes of two arrays, or of five if the weight is nested."""
    layout = _WEIGHT_4BIT[len(shape)]
    words = [word for buffer in buffers for word in buffer]
    header = (layout.size, CODES[code], block_size, len(buffers) > 2, len(shape))
    return layout.pack(*header, *device, *shape, *words, *[0] * (10 - len(words)))


def problem(op: int, dtype: int, shape: Sequence[int], block_size: int, *flags: bool) -> bytes:
    layout = _PROBLEM[len(shape)]
    return layout.pack(layout.size, op, dtype, len(shape), *shape, block_size, *flags)


def dequantize_options(stream: int) -> bytes:
    return _DEQUANTIZE_OPTIONS.pack(_DEQUANTIZE_OPTIONS.size, stream)


def quantize_options(stream: int, workspace: tuple[int, int]) -> bytes:
    return _QUANTIZE_OPTIONS.pack(_QUANTIZE_OPTIONS.size, stream, *workspace)


def gemm_4bit_options(
    stream: int, workspace: tuple[int, int], untransposed: bool, batch_invariant: bool
) -> bytes:
    size = _GEMM_4BIT_OPTIONS.size
    return _GEMM_4BIT_OPTIONS.pack(size, stream, *workspace, untransposed, batch_invariant)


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
