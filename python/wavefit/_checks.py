"""Checks of arguments, and the library's limits of size, applied before anything is allocated."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any, TypeVar

T = TypeVar("T")

UNCHECKED_ELEMENTS = 2**28
"""Results of no more elements need no check."""

_MAX_SIZE = 2**31 - 2**16


def one_of(choices: Iterable[Any], value: T, name: str) -> T:
    if value not in tuple(choices):
        *others, last = map(repr, choices)
        raise ValueError(f"{name} is {value!r}, but must be {', '.join(others)} or {last}")
    return value


def check_elements(shape: Sequence[int], name: str, exponent: int = 38) -> None:
    if math.prod(shape) > 1 << exponent:
        raise ValueError(f"{name} has shape {list(shape)}, but the limit is 2^{exponent} elements")


def check_results(*shapes: Sequence[int]) -> None:
    """Of a dense, grouped or scaled GEMM, or of all those of a list."""
    total = 0
    for shape in shapes:
        for name, size in zip(chain("NM", repeat("batches")), reversed(shape), strict=False):
            if size > _MAX_SIZE:
                raise ValueError(f"{name} is {size}, but must be from 0 to 2^31 - 2^16")
        total += -(-math.prod(shape[:-1]) // 8) * -(-math.prod(shape[-1:]) // 8) * 64
    if total > 2**35:
        subject = f"the result has shape {list(shapes[0])}" if len(shapes) == 1 else None
        raise ValueError(
            f"{subject or f'the results have {total} elements'}, but the limit is 2^35 elements, "
            "with each M and N rounded up to 8"
        )


def check_4bit_result(shape: Sequence[int]) -> None:
    if math.prod(shape) <= 2**26:
        return
    m, n = math.prod(shape[:-1]), shape[-1]
    if m >= 2**31:
        raise ValueError(f"M is {m}, but must be from 0 to 2^31 - 1")
    if n > 2**26:
        raise ValueError(f"N is {n}, but must be from 0 to 2^26")
    if m * n > 2**35:
        raise ValueError(f"M x N is {m} x {n}, but the limit is 2^35 elements")
