"""Weights in the packed layout: int4, int8, MXFP4 and NVFP4."""

import ctypes
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from wavefit import _abi
from wavefit._arrays import Array, Framework, dtype_name
from wavefit._checks import one_of
from wavefit._frameworks import framework_of
from wavefit._library import check, lib
from wavefit._operands import Call
from wavefit._packed_format import FP4_SCALES, PackedFormat, Parts, checked_size
from wavefit._plain_weight import PlainWeight
from wavefit._weight4bit import Weight4bit

_INTEGERS = {"uint8": _abi.OPAQUE_DTYPES[1], "int32": _abi.INT32}


class PackedWeight(Weight4bit):
    """A weight from `pack_4bit` or `pack_8bit`. Its layout is only for memory, not for files."""

    _format: PackedFormat  # type: ignore[assignment]

    def __init__(self, form: PackedFormat, packed: Array) -> None:
        super().__init__(form, {"packed": packed})  # type: ignore[arg-type]

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Array], key: str) -> "PackedWeight":
        """Packs the entries that `state_dict` gave, on the device of the codes."""
        return pack(PlainWeight.from_state_dict(tensors, key))

    def state_dict(self, key: str) -> dict[str, Array]:
        """Plain codes and scales, in memory of their own."""
        return self._plain().state_dict(key)

    def unpack(self, *, nibbles: bool = False) -> Parts:
        """The arrays that it was packed from. With `nibbles`, a byte holds two 4-bit codes."""
        return Parts(**self._unpacked(nibbles, *self._format.arrays(nibbles)))

    def shard(self, axis: int, start: int, length: int) -> "PackedWeight":
        """A copy of `length` indices along `axis`. Along K it starts on a group, or lies in one."""
        shape, first = list(self.shape), (ctypes.c_int64 * len(self.shape))()
        if not -len(shape) <= operator.index(axis) < len(shape):
            raise ValueError(f"axis is {axis}, but the weight has shape {shape}")
        shape[axis] = checked_size(length, "length", 0)
        first[axis] = max(min(operator.index(start), 2**62), -(2**62))
        form = replace(self._format, shape=tuple(shape))
        shard = _empty(form, self._framework, self._placement.device)
        check(lib.wavefit_cut_shard(self._describe(), first, shard._describe(), self._options()))
        return shard

    def stored_as(self, dtype: Any) -> NoReturn:
        raise TypeError("a packed weight's bytes are never stored, so they take no other type")

    def __repr__(self) -> str:
        return (
            f"PackedWeight(shape={self.shape}, code={self.code!r}, block_size={self.block_size}, "
            f"device={str(self.device)!r})"
        )

    def _plain(self) -> PlainWeight:
        nibbles = self._format.bits == 4
        return PlainWeight(self._format, self.unpack(nibbles=nibbles), nibbles)

    def _part(self, name: str) -> Array:
        return self._unpacked(False, name)[name]

    def _unpacked(self, nibbles: bool, *names: str) -> dict[str, Array]:
        kinds, call = self._format.arrays(nibbles), Call(self._framework)
        arrays = {name: call.framework.empty(*kinds[name], self.device) for name in names}
        if str(self.device) != "meta":
            plain, _tensors = _describe_plain(call, arrays, nibbles)
            check(lib.wavefit_unpack(self._describe(), plain, self._options()))
        return arrays

    def _options(self) -> bytes:
        return _abi.stream_options(self._framework.stream(self._placement.id))

    def _mapped(self, function: Callable[[Array], Array]) -> "PackedWeight":
        return PackedWeight(self._format, function(self.packed))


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
    parts = Parts(codes, scales, zeros, global_scale, order)
    return pack(PlainWeight.of(parts, code, group_size, k))


def pack_8bit(
    codes: Array,
    scales: Array,
    *,
    zeros: Array | None = None,
    group_size: int | None = None,
    order: Array | None = None,
) -> PackedWeight:
    """As `pack_4bit` with "int4", for codes from 0 to 255. Zeros are 128 if not given."""
    return pack(PlainWeight.of(Parts(codes, scales, zeros, None, order), "int8", group_size))


def pack(plain: PlainWeight) -> PackedWeight:
    call = Call(framework_of(plain.parts.codes, "codes"))
    device = call.framework.placement(plain.parts.codes, "codes").device
    arrays = {name: x for name, x in plain.parts._asdict().items() if x is not None}
    described, _tensors = _describe_plain(call, arrays, plain.nibbles)
    plain.check_values()
    q = _empty(plain.form, call.framework, device)
    check(lib.wavefit_pack(described, q._describe(), q._options()))
    return q


def _empty(form: PackedFormat, framework: Framework, device: Any) -> PackedWeight:
    return PackedWeight(form, framework.empty((form.nbytes(),), "uint8", device))


def _describe_plain(call: Call, arrays: dict[str, Array], nibbles: bool) -> tuple[bytes, object]:
    """A wavefit_plain_weight, and the structs that it points to, which must outlive its use."""
    tensors = {
        name: ctypes.create_string_buffer(call.read(x, name, _INTEGERS.get(dtype_name(x.dtype), 0)))
        for name, x in arrays.items()
    }
    addresses = [ctypes.addressof(tensors[x]) if x in tensors else None for x in Parts._fields]
    return _abi.plain_weight(addresses, nibbles), tensors
