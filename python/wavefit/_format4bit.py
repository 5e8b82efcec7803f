"""The facts of bitsandbytes' 4-bit format that Python needs. docs/formats.md has them all."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wavefit import _abi
from wavefit._checks import one_of

BLOCK_SIZES = tuple(1 << shift for shift in range(5, 13))
NESTED_BLOCKS = 256
MAX_ELEMENTS = 1 << 36

_FP4_MAGNITUDES = (1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# fmt: off
CODEBOOKS = {
    "nf4": (
        -1.0, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.184773430, -0.0910500363,
        0.0, 0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004,
        0.722956836, 1.0,
    ),
    "fp4": (0.0, *_FP4_MAGNITUDES, 0.0, *(-value for value in _FP4_MAGNITUDES)),
}
# fmt: on


def check_code(code: str, name: str = "code") -> str:
    return one_of(CODEBOOKS, code, name)


def check_block_size(block_size: object, name: str = "block_size") -> int:
    if not hasattr(block_size, "__index__") or block_size not in BLOCK_SIZES:
        raise ValueError(f"{name} is {block_size!r}, but must be a power of two from 32 to 4096")
    return operator.index(block_size)


@dataclass(frozen=True)
class Format4bit:
    """Everything about a weight but its numbers."""

    shape: tuple[int, ...]
    dtype: str
    code: str
    block_size: int
    nested: bool
    details = (0, 0, 0)  # the fields that only a packed weight has

    def __post_init__(self) -> None:
        _abi.check_rank(self.shape, "the weight")
        if math.prod([max(size, 1) for size in self.shape]) > MAX_ELEMENTS:
            raise ValueError(f"the shape is {list(self.shape)}, but the limit is 2^36 elements")

    def arrays(self) -> dict[str, tuple[int, str]]:
        """The length and dtype of each array that holds the weight, in the C struct's order."""
        count = math.prod(self.shape)
        blocks = (count + self.block_size - 1) // self.block_size
        packed = ((count + 1) // 2, "uint8")
        if not self.nested:
            return {"packed": packed, "absmax": (blocks, "float32")}
        return {
            "packed": packed,
            "absmax": (blocks, "uint8"),
            "nested_absmax": ((blocks + NESTED_BLOCKS - 1) // NESTED_BLOCKS, "float32"),
            "nested_code": (256, "float32"),
            "nested_offset": (1, "float32"),
        }

    def allocate(self, empty: Callable[[tuple[int, ...], str], Any]) -> dict[str, Any]:
        """`empty` makes an array of a shape and dtype."""
        return {
            name: empty((length, 1) if name == "packed" else (length,), dtype)
            for name, (length, dtype) in self.arrays().items()
        }
