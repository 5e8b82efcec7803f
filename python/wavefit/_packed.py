"""Weights in the packed layout: int4, int8, MXFP4 and NVFP4."""

import ctypes
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from wavefit import _abi
from wavefit._arrays import Array, Framework, dtype_name, float_dtype_name
from wavefit._checks import one_of
from wavefit._frameworks import framework_of
from wavefit._library import check, lib
from wavefit._operands import Call
from wavefit._weight4bit import Weight4bit

FP4_SCALES = {"mxfp4": ("uint8", 32), "nvfp4": ("float8_e4m3fn", 16)}
"""The type of a scale, and the group size."""
_CODES = {"uint8": _abi.OPAQUE_DTYPES[1], "int32": _abi.INT32}


@dataclass(frozen=True)
class PackedFormat:
    """Everything about a packed weight but its numbers."""

    shape: tuple[int, ...]
    code: str
    block_size: int
    scale_dtype: str
    has_zeros: bool = False
    has_order: bool = False
    nested = False

    @property
    def dtype(self) -> str:
        return self.scale_dtype if self.scale_dtype in _abi.FLOAT_DTYPES else "bfloat16"

    def describe(self, device: _abi.DeviceId, memory: tuple[int, int]) -> bytes:
        details = _abi.FLOAT_DTYPES.get(self.scale_dtype, 0), self.has_zeros, self.has_order
        buffers = [memory, (0, 0)]
        return _abi.weight_4bit(self.code, self.block_size, device, self.shape, buffers, details)

    def nbytes(self) -> int:
        size = ctypes.c_size_t()
        check(lib.wavefit_weight_4bit_bytes(self.describe(_abi.CPU, (0, 0)), size))
        return size.value

    def parts(self, nibbles: bool) -> list[tuple[tuple[int, ...], str] | None]:
        """The shape and type of each of `Parts`, or None for one that this format lacks."""
        *rows, k = self.shape
        groups = (*rows, -(-k // self.block_size))
        return [
            ((*rows, -(-k // 2) if nibbles else k), "uint8"),
            (groups, self.scale_dtype),
            (groups, "uint8") if self.has_zeros else None,
            (tuple(rows), "float32") if self.code == "nvfp4" else None,
            ((*rows[:-1], k), "int32") if self.has_order else None,
        ]


class Parts(NamedTuple):
    """A packed weight's plain arrays, as `pack_4bit` takes them."""

    codes: Array
    scales: Array
    zeros: Array | None = None
    global_scale: Array | None = None
    order: Array | None = None


class PackedWeight(Weight4bit):
    """A weight from `pack_4bit` or `pack_8bit`. Its layout is only for memory, not for files."""

    _format: Any

    def __init__(self, form: PackedFormat, packed: Array) -> None:
        super().__init__(form, {"packed": packed})  # type: ignore[arg-type]

    @classmethod
    def _empty(cls, form: PackedFormat, framework: Framework, device: Any) -> "PackedWeight":
        return cls(form, framework.empty((form.nbytes(),), "uint8", device))

    def unpack(self, *, nibbles: bool = False) -> Parts:
        """The arrays that it was packed from. With `nibbles`, a byte holds two 4-bit codes."""
        framework, device = self._framework, self._placement.device
        kinds = self._format.parts(nibbles)
        parts = Parts(*[kind and framework.empty(*kind, device) for kind in kinds])
        self._exchange(parts, nibbles, lambda plain, weight, *rest: lib.wavefit_unpack(weight, plain, *rest))
        return parts

    def shard(self, axis: int, start: int, length: int) -> "PackedWeight":
        """A copy of `length` indices along `axis`. Along K it starts on a group, or lies in one."""
        shape, first = list(self.shape), (ctypes.c_int64 * len(self.shape))()
        shape[axis], first[axis] = operator.index(length), operator.index(start)
        form = replace(self._format, shape=tuple(shape))
        shard = self._empty(form, self._framework, self._placement.device)
        check(lib.wavefit_cut_shard(self._describe(), first, shard._describe(), self._options()))
        return shard

    def __repr__(self) -> str:
        return (
            f"PackedWeight(shape={self.shape}, code={self.code!r}, block_size={self.block_size}, "
            f"device={str(self.device)!r})"
        )

    def _options(self) -> bytes:
        return _abi.stream_options(self._framework.stream(self._placement.id))

    def _exchange(self, parts: Parts, nibbles: bool, function: Callable[..., int]) -> None:
        call = Call(self._framework)
        described = [
            x if x is None else ctypes.create_string_buffer(call.read(x, name, _code_of(x)))
            for name, x in parts._asdict().items()
        ]
        plain = _abi.plain_weight([x and ctypes.addressof(x) for x in described], nibbles)
        check(function(plain, self._describe(), self._options()))

    def _mapped(self, function: Callable[[Array], Array]) -> "PackedWeight":
        return PackedWeight(self._format, function(self.packed))

    def _describe(self) -> bytes:
        addresses = [self._framework.address(self.packed)]
        if addresses != self._described[0]:
            memory = addresses[0], self.packed.nbytes
            self._described = addresses, self._format.describe(self._placement.id, memory)
        return self._described[1]


def _code_of(x: Array) -> int:
    return _CODES.get(dtype_name(getattr(x, "dtype", None)), 0)


def pack_4bit(
    codes: Array,
    scales: Array,
    *,
    code: str,
    zeros: Array | None = None,
    global_scale: Array | None = None,
    group_size: int | None = None,
    order: Array | None = None,
    k: int | None = None,
) -> PackedWeight:
    """Packs uint8 `codes` of [..., N, K], with `scales` and `zeros` of [..., N, groups].

    "int4" is (code - zero) * scale, with float scales, and zeros that are 8 if not given. "mxfp4"
    is e2m1(code) * 2^(scale - 127), with uint8 scales. "nvfp4" is e2m1(code) * scale *
    global_scale, with e4m3 scales and an fp32 `global_scale` of [..., 1] or [..., N].

    `group_size` is needed only if the last group is short. For act-order, `order` is an int32
    permutation of [..., K], and column order[i] belongs to group i // group_size. If `k` is given,
    each byte of `codes` holds two of the k columns, the even one in its low half.
    """
    one_of(("int4", *FP4_SCALES), code, "code")
    return _pack(Parts(codes, scales, zeros, global_scale, order), code, group_size, k)


def pack_8bit(
    codes: Array,
    scales: Array,
    *,
    zeros: Array | None = None,
    group_size: int | None = None,
    order: Array | None = None,
) -> PackedWeight:
    """As `pack_4bit` with "int4", for codes from 0 to 255. Zeros are 128 if not given."""
    return _pack(Parts(codes, scales, zeros, None, order), "int8", group_size, None)


def _pack(parts: Parts, code: str, group_size: int | None, k: int | None) -> PackedWeight:
    codes, scales, zeros, global_scale, order = parts
    framework = framework_of(codes, "codes")
    framework.require(scales, "scales")
    if codes.ndim not in (2, 3) or scales.ndim != codes.ndim:
        raise ValueError(
            f"codes and scales have shapes {list(codes.shape)} and {list(scales.shape)}, "
            "but both must have two axes, or three"
        )
    shape = *codes.shape[:-1], codes.shape[-1] if k is None else operator.index(k)
    scale_dtype, usual = FP4_SCALES.get(code) or (
        float_dtype_name(scales.dtype, "scales"),
        -(-shape[-1] // max(scales.shape[-1], 1)) or 32,
    )
    group_size = usual if group_size is None else operator.index(group_size)
    form = PackedFormat(shape, code, group_size, scale_dtype, zeros is not None, order is not None)
    q = PackedWeight._empty(form, framework, framework.placement(codes, "codes").device)
    if code == "nvfp4":
        rows = framework.empty(shape[:-1], "float32", q.device)
        rows[...] = 1 if global_scale is None else global_scale
        parts = parts._replace(global_scale=rows)
    q._exchange(parts, k is not None, lib.wavefit_pack)
    return q
