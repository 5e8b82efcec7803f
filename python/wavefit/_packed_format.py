"""The facts of int4, int8, MXFP4 and NVFP4 weights that Python needs."""

import ctypes
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wavefit import _abi
from wavefit._arrays import Array
from wavefit._checks import one_of
from wavefit._library import check, lib

PACKED_CODES = ("int4", "int8", "mxfp4", "nvfp4")
FP4_SCALES = {"mxfp4": "uint8", "nvfp4": "float8_e4m3fn"}
FP4_GROUPS = {"mxfp4": 32, "nvfp4": 16}
GROUP_MULTIPLE = 32
"""Of an integer weight's groups, unless a row is one group."""
USUAL_GROUP = 128
E2M1 = tuple(sign * x for sign in (1.0, -1.0) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


class Parts(NamedTuple):
    """A packed weight's plain arrays, as `pack_4bit` takes them."""

    codes: Array
    scales: Array
    zeros: Array | None = None
    global_scale: Array | None = None
    order: Array | None = None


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

    @classmethod
    def from_label(cls, shape: Sequence[int], label: str, block_size: int) -> "PackedFormat":
        code, _, details = label.partition(" ")
        words = details.split(" ")
        one_of(PACKED_CODES, code, "code")
        form = cls(tuple(shape), code, block_size, words[0], "zeros" in words, "order" in words)
        if form.label != label or form.scale_dtype not in (*_abi.DTYPES, "uint8"):
            raise ValueError(f"code is {label!r}, but must come from weight_arguments")
        return form

    @property
    def label(self) -> str:
        """All but the sizes, such as "int4 float16 zeros"."""
        extras = (" zeros" if self.has_zeros else "") + (" order" if self.has_order else "")
        return self.code + " " + self.scale_dtype + extras

    @property
    def bits(self) -> int:
        return 8 if self.code == "int8" else 4

    @property
    def middle(self) -> int:
        """The zero point of symmetric integers."""
        return 1 << self.bits - 1

    @property
    def groups(self) -> int:
        """In a row."""
        return -(-self.shape[-1] // self.block_size)

    @property
    def dtype(self) -> str:
        return self.scale_dtype if self.scale_dtype in _abi.FLOAT_DTYPES else "bfloat16"

    @property
    def details(self) -> tuple[int, bool, bool]:
        """The fields of a wavefit_weight_4bit that only a packed weight has."""
        return _abi.FLOAT_DTYPES.get(self.scale_dtype, 0), self.has_zeros, self.has_order

    def nbytes(self) -> int:
        unbound = _abi.weight_4bit(
            self.code, self.block_size, _abi.CPU, self.shape, [], self.details
        )
        size = ctypes.c_size_t()
        check(lib.wavefit_weight_4bit_bytes(unbound, size))
        return size.value

    def arrays(self, nibbles: bool) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and type of those of `Parts` that this format has."""
        *rows, k = self.shape
        arrays = {
            "codes": ((*rows, -(-k // 2) if nibbles else k), "uint8"),
            "scales": ((*rows, self.groups), self.scale_dtype),
        }
        if self.has_zeros:
            arrays["zeros"] = (*rows, self.groups), "uint8"
        if self.code == "nvfp4":
            arrays["global_scale"] = tuple(rows), "float32"
        if self.has_order:
            arrays["order"] = (*rows[:-1], k), "int32"
        return arrays


def checked_size(size: object, name: str, least: int = 1) -> int:
    if not hasattr(size, "__index__") or not least <= operator.index(size) < 2**31:
        raise ValueError(f"{name} is {size!r}, but must be an integer from {least} to 2^31 - 1")
    return operator.index(size)
